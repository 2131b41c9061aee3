"""A call to libnvidia-ml as plain data: a name with the numbers that went in, and the values that came out."""

import ctypes
import re

_OUTPUT = (type(ctypes.byref(ctypes.c_int())), ctypes.Array)


def describe(function, arguments):
    """Such as "TotalEccErrors 1 0". A buffer's length is left out."""
    words = [re.sub(r"^nvml(?:Device|System)?(?:Get)?|_v\d$(?<!MemoryInfo_v2)", "", function)]
    for argument in arguments:
        if isinstance(argument, _OUTPUT):
            break
        if not isinstance(argument, ctypes._Pointer):
            words.append(str(getattr(argument, "value", argument)))
    return " ".join(words)


def outputs(arguments):
    return [getattr(argument, "_obj", argument) for argument in arguments if isinstance(argument, _OUTPUT)]


def read(output):
    if isinstance(output, ctypes.Structure):
        plain = ((name, getattr(output, name)) for name, *_ in output._fields_ if name != "version")
        return {name: _text(value) for name, value in plain if isinstance(value, int | str | bytes)}
    return _text(output.value) if hasattr(output, "value") else None


def write(output, value):
    if isinstance(output, ctypes.Structure):
        for name in value.keys() & {name for name, *_ in output._fields_}:
            setattr(output, name, value[name].encode() if isinstance(value[name], str) else value[name])
    else:
        output.value = value.encode() if isinstance(value, str) else value


def _text(value):
    return value.decode() if isinstance(value, bytes) else value
