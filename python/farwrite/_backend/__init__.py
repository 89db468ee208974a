"""The back end of torch.distributed. `group` is what torch sees, over `collectives` and `messages`."""

import torch.distributed as dist

from .group import NAME, create


def register() -> None:
    """Makes `init_process_group("farwrite")` work. From torch 2.14 on, torch finds this by itself."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])
