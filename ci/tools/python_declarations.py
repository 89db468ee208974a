"""Reads C declarations on standard input, and prints them as ctypes declarations."""

import re
import sys

from pycparser import CParser, c_ast

TITLE = '"""The library\'s declarations. Generated from include/farwrite.h by ci/header: do not edit."""'
# Each standard type's name in ctypes, and its letter in a format of the struct module.
SCALARS = {
    "bool": ("c_bool", "?"),
    "char": ("c_char", "c"),
    "double": ("c_double", "d"),
    "float": ("c_float", "f"),
    "int32_t": ("c_int32", "i"),
    "int64_t": ("c_int64", "q"),
    "ptrdiff_t": ("c_ssize_t", "n"),
    "size_t": ("c_size_t", "N"),
    "uint32_t": ("c_uint32", "I"),
    "uint64_t": ("c_uint64", "Q"),
}
# The fast paths pack these with the struct module, which is quicker than ctypes, and pass the bytes.
PACKED = ("fw_buffer", "fw_operation", "fw_tensor")
# Pointers to these are users' arrays, which the package knows by their address.
ELEMENTS = ("void", "const void", "float", "const float", "const uint64_t", "const int64_t")


class Header:
    def __init__(self, text: str) -> None:
        code = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
        code = re.sub(r"#ifdef __cplusplus.*?#endif", "", code, flags=re.DOTALL)
        self.constants: list[tuple[str, str]] = re.findall(r"^#define (FW_\w+) (.+)$", code, flags=re.MULTILINE)
        standard = "".join(f"typedef int {name};" for name in SCALARS if name not in ("char", "double", "float"))
        declarations = CParser().parse(standard + re.sub(r"^#.*", "", code, flags=re.MULTILINE)).ext
        self.aliases: dict[str, c_ast.Node] = {}
        self.structures: dict[str, list[c_ast.Decl]] = {}
        self.functions: dict[str, c_ast.FuncDecl] = {}
        for declaration in declarations:
            name, kind = declaration.name, declaration.type
            if isinstance(kind, c_ast.FuncDecl):
                self.functions[name] = kind
            elif isinstance(kind.type, c_ast.Struct):
                self.structures[name] = kind.type.decls
            elif name not in SCALARS:
                self.aliases[name] = kind

    def ctype(self, kind: c_ast.Node) -> str:
        if isinstance(kind, c_ast.PtrDecl):
            return self.pointer_to(kind.type)
        name = name_of(kind)
        if name in self.aliases:
            return self.ctype(self.aliases[name])
        if name in self.structures:
            return name
        return "None" if name == "void" else SCALARS[name][0]

    def pointer_to(self, target: c_ast.Node) -> str:
        if isinstance(target, c_ast.FuncDecl):
            return "c_void_p"
        if isinstance(target, c_ast.TypeDecl):
            name = name_of(target)
            if name == "char" or name in PACKED:
                if "const" not in target.quals:
                    sys.exit(f"the header has a `{name} *` that is not const, and Python would pass it immutable bytes")
                return "c_char_p"
            if " ".join([*target.quals, name]) in ELEMENTS:
                return "c_void_p"
        return f"POINTER({self.ctype(target)})"

    def format(self, kind: c_ast.Node) -> str:
        if isinstance(kind, c_ast.PtrDecl):
            return "P"
        name = name_of(kind)
        if name in self.aliases:
            return self.format(self.aliases[name])
        return self.structure_format(name) if name in self.structures else SCALARS[name][1]

    def structure_format(self, name: str) -> str:
        # Each packed structure holds a pointer, so it starts and ends at a pointer's alignment.
        return "0P" + "".join(self.format(field.type) for field in self.structures[name]) + "0P"

    def signature(self, function: c_ast.FuncDecl) -> str:
        parameters = [self.ctype(parameter.type) for parameter in function.args.params]
        return f"{self.ctype(function.type)}, [{', '.join(kind for kind in parameters if kind != 'None')}]"

    def as_python(self) -> list[str]:
        lines = [f"{name} = {value}" for name, value in self.constants]
        for name, fields in self.structures.items():
            if name in PACKED:
                lines.append(f'{name} = struct.Struct("{self.structure_format(name)}")')
                lines.append(f'"""Packs {", ".join(field.name for field in fields)}."""')
            else:
                pairs = "".join(f'("{field.name}", {self.ctype(field.type)}),' for field in fields)
                lines.append(f"class {name}(Structure): _fields_ = ({pairs})")
        entries = "".join(f'"{name}": ({self.signature(function)}),' for name, function in self.functions.items())
        lines.append(f"FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {{{entries}}}")
        lines.append('"""The result and the parameters of each function."""')
        used = sorted(set(re.findall(r"\b(?:POINTER|Structure|c_\w+)\b", " ".join(lines))))
        return [TITLE, "import struct", f"from ctypes import {', '.join(used)}", "from typing import Any", "", *lines]


def name_of(kind: c_ast.TypeDecl) -> str:
    name: str = kind.type.name if isinstance(kind.type, c_ast.Struct) else " ".join(kind.type.names)
    return name


if __name__ == "__main__":
    print(*Header(sys.stdin.read()).as_python(), sep="\n")
