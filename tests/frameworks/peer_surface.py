"""Prints every public name, parameter and attribute of the installed llama-cpp-python, as JSON."""

import ast
import ctypes
import importlib
import inspect
import json
import pkgutil


def parameters(function):
    """Each named parameter, with its default if that is a plain value. An empty list is as good as None."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return {}
    return {
        each.name: each.default if isinstance(each.default, int | float | str) else None
        for each in found
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name != "self"
    }


def is_pointer(kind):
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure):
        return any(is_pointer(field[1]) for field in kind._fields_)
    pointers = (ctypes._Pointer, ctypes.c_void_p, ctypes._CFuncPtr)
    return isinstance(kind, type) and issubclass(kind, pointers)


def defined_in(module):
    """Yield each name that a module's own source binds, with its node."""
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = [node.name] if hasattr(node, "name") else [each.id for each in targets if hasattr(each, "id")]
        yield from ((name, node) for name in names if not name.startswith("_") and hasattr(module, name))


def of_class(kind, node):
    is_ours = [base for base in kind.__mro__ if base.__module__.startswith("llama_cpp")]
    names = {name for base in is_ours for name in vars(base) if name == "__call__" or name[0] != "_"}
    members = {name: getattr(kind, name) for name in names}
    assigned = {
        each.attr
        for each in ast.walk(node)
        if isinstance(getattr(each, "ctx", None), ast.Store)
        and getattr(getattr(each, "value", 0), "id", 0) == "self"
    }
    return {name: {} for name in assigned if name[0] != "_"} | {
        name: {"parameters": parameters(value)} if inspect.isroutine(value) else {}
        for name, value in members.items()
    }


def of_c_api(value):
    if type(value) is int:
        return {"value": value}
    if isinstance(value, ctypes._CFuncPtr):
        return {"needs_a_pointer": any(map(is_pointer, [*value.argtypes, value.restype]))}
    return {"needs_a_pointer": value not in (ctypes.c_int32, ctypes.c_uint32)}


def surface():
    package, found = importlib.import_module("llama_cpp"), {}
    for _, short, _ in pkgutil.iter_modules(package.__path__):
        if short.startswith("_"):
            continue
        found[short] = {"is_module": True}
        if not short.startswith("llama") or short == "llama_cpp_ext":
            continue
        module = importlib.import_module(f"llama_cpp.{short}")
        for name, node in defined_in(module):
            value, where = getattr(module, name), f"{short}.{name}"
            if short == "llama_cpp":
                found[where] = of_c_api(value)
            elif short == "llama_types" or not (inspect.isclass(value) or inspect.isfunction(value)):
                found[where] = {}
            else:
                found[where] = {"parameters": parameters(value)}
                members = of_class(value, node) if inspect.isclass(value) else {}
                found |= {f"{where}.{member}": about for member, about in members.items()}
            if getattr(package, name, None) is value:
                found[name] = found[where]
    for name, value in vars(package).items():
        origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
        if name[0] != "_" and origin.startswith("llama_cpp._") and "ctypes" not in origin:
            found.setdefault(name, {"is_module": inspect.ismodule(value)})
    return found


if __name__ == "__main__":
    print(json.dumps(surface()))
