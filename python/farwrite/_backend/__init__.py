"""The back end of torch.distributed. `group` is what torch sees, over `collectives` and `messages`."""

from typing import Any

import torch.distributed

NAME = "farwrite"


def register() -> None:
    """Makes `init_process_group("farwrite")` work. From torch 2.14 on, torch finds this by itself."""
    backends = torch.distributed.Backend
    if NAME.upper() not in backends._plugins:
        backends.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, backend_options: Any) -> Any:
    # The rest builds on more of torch than a program that only uses the hook should depend on.
    from .group import create

    return create(options)
