"""A PJRT plugin made of jaxlib's CPU client, which has collectives between processes.

XLA's own CPU plugin has none, and the CUDA plugin's stand-in computes nothing. Programs run at
once, and buffers are NumPy's arrays. It calls itself CUDA, and so is given a GPU's programs.
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import re
import socket
import subprocess
import sysconfig
import traceback
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
ABI = (HERE.parents[2] / "src/pjrt/abi.h").read_text()
DTYPES = {1: "bool", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "u1", 10: "f2", 11: "f4", 12: "f8"}
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
objects, handles, kept, functions = {}, itertools.count(1), [], {}


def environment(folder):
    library, headers = folder / "libjaxlib_plugin.so", sysconfig.get_paths()["include"]
    source = HERE / "jaxlib_plugin.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    return {
        "PJRT_DEVICE": "CUDA",
        "PJRT_LIBRARY_PATH": str(library),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE, HERE.parent, HERE.parents[2] / "examples"])),
    }


@functools.cache
def structure(name):
    """As abi.h declares it."""

    def kind(line):
        if "*" in line or re.search(r"Handle|size_t|int64_t|OnReady", line):
            return ctypes.c_size_t
        return ctypes.c_bool if "bool" in line else ctypes.c_int

    body = re.search(rf"struct {name} \{{.*?Header header;(.*?)\n\}};", ABI, re.DOTALL)[1]
    lines = re.findall(r"^  (.*?(\w+)(?:\)\([\w*]+\))?);", body, re.MULTILINE)
    fields = [("header", ctypes.c_size_t * 2), *((field, kind(line)) for line, field in lines)]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def handle(value):
    objects[number := next(handles)] = value
    return number


def words(address, count):
    return (ctypes.c_size_t * count).from_address(address) if count else []


def give(arguments, field, values, count=None):
    """Text, or an array of handles."""
    is_text = isinstance(values, bytes)
    array = (ctypes.c_char if is_text else ctypes.c_size_t) * len(values)
    kept.append(array(*values))
    setattr(arguments, field, ctypes.addressof(kept[-1]))
    setattr(arguments, count or f"{field}_size", len(values))


def exported(function):
    def call(address):
        try:
            function(structure(function.__name__).from_address(address))
        except Exception:
            return handle(traceback.format_exc().encode())

    functions[function.__name__] = Function(call)


def sets(name, field, compute):
    def function(arguments):
        value = compute(arguments)
        give(arguments, field, value) if isinstance(value, bytes) else setattr(
            arguments, field, value
        )

    function.__name__ = name
    exported(function)


def meeting_address(arguments, rank):
    """Rank 0 tells the others its port, by the key-value store that Tarry has given."""
    host, key = os.environ.get("MASTER_ADDR", "127.0.0.1"), b"port"
    if rank == 0:
        with socket.create_server((host, 0)) as listener:
            put = structure("KeyValuePutCallback_Args")(user_arg=arguments.kv_put_user_arg)
            give(put, "value", str(listener.getsockname()[1]).encode())
        give(put, "key", key)
        assert not Function(arguments.kv_put_callback)(ctypes.addressof(put))
    get = structure("KeyValueGetCallback_Args")(user_arg=arguments.kv_get_user_arg)
    get.timeout_in_ms = 60_000
    give(get, "key", key)
    assert not Function(arguments.kv_get_callback)(ctypes.addressof(get))
    return f"{host}:{ctypes.string_at(get.value, get.value_size).decode()}"


def leave(link):
    """Its thread must not call Python as that ends. Rank 0, which serves it, may have gone."""
    with contextlib.suppress(RuntimeError):
        link.shutdown()


@exported
def Client_Create(arguments):
    global client, jax, _jax, jaxlib_attention
    import jax
    import jaxlib_attention
    from jaxlib import _jax, xla_client

    jax.config.update("jax_enable_x64", True)
    given = (structure("NamedValue") * arguments.num_options).from_address(arguments.create_options)
    options = {ctypes.string_at(each.name, each.name_size): each.int64_value for each in given}
    rank, ranks, link, gloo = options.get(b"node_id", 0), options.get(b"num_nodes", 1), None, None
    if ranks > 1:
        address = meeting_address(arguments, rank)
        if rank == 0:
            kept.append(_jax.get_distributed_runtime_service(address, ranks, recoverable=True))
        # It would otherwise end this process when another does.
        link = _jax.get_distributed_runtime_client(
            address, rank, missed_heartbeat_callback=lambda *_: None, shutdown_timeout=2
        )
        link.connect()
        atexit.register(leave, link)
        gloo = _jax.make_gloo_tcp_collectives(link, interface=os.environ["GLOO_SOCKET_IFNAME"])
    client = xla_client.make_cpu_client(False, link, rank, ranks, gloo, 1)
    arguments.client = handle(client)


@exported
def Client_AddressableDevices(arguments):
    devices = [*map(handle, client.local_devices())]
    give(arguments, "addressable_devices", devices, "num_addressable_devices")


@exported
def Client_Devices(arguments):
    give(arguments, "devices", [*map(handle, client.devices())], "num_devices")


@exported
def DeviceDescription_Attributes(arguments):
    kept.append(attribute := structure("NamedValue")())
    give(attribute, "name", b"compute_capability")
    give(attribute, "int64_value", b"9.0", "value_size")
    arguments.attributes, arguments.num_attributes = ctypes.addressof(attribute), 1


@exported
def Client_Compile(arguments):
    program = structure("Program").from_address(arguments.program)
    options = _jax.CompileOptions.ParseFromString(
        ctypes.string_at(arguments.compile_options, arguments.compile_options_size)
    )
    devices = client.local_devices() if options.compile_portable_executable else client.devices()
    options.compile_portable_executable = False
    text = jaxlib_attention.without_cudnn(
        ctypes.string_at(program.code, program.code_size).decode()
    )
    arguments.executable = handle(client.compile_and_load(text, devices, options))


@exported
def Executable_OptimizedProgram(arguments):
    program = structure("Program").from_address(arguments.program)
    module = objects[arguments.executable].hlo_modules()[0].as_serialized_hlo_module_proto()
    if program.code:
        ctypes.memmove(program.code, module, len(module))
    program.code_size = len(module)
    give(program, "format", b"hlo")


@exported
def Client_BufferFromHostBuffer(arguments):
    shape = [*words(arguments.dims, arguments.num_dims)]
    array = np.empty(shape, DTYPES.get(arguments.type, jax.numpy.bfloat16))
    ctypes.memmove(array.ctypes.data, arguments.data, array.nbytes)
    arguments.buffer = handle(array)


@exported
def Buffer_ToHostBuffer(arguments):
    ctypes.memmove(arguments.dst, objects[arguments.src].tobytes(), arguments.dst_size)


@exported
def Buffer_Destroy(arguments):
    del objects[arguments.buffer]


@exported
def LoadedExecutable_Execute(arguments):
    (device,), (inputs,) = client.local_devices(), words(arguments.argument_lists, 1)
    arrays = [jax.device_put(objects[x].copy(), device) for x in words(inputs, arguments.num_args)]
    run = objects[arguments.executable].execute_sharded(arrays)
    results = [np.array(each) for (each,) in run.disassemble_into_single_device_arrays()]
    for i, result in enumerate(results):
        words(words(arguments.output_lists, 1)[0], len(results))[i] = handle(result)


sets("Error_Message", "message", lambda given: objects[given.error])
sets("Client_PlatformName", "platform_name", lambda _: b"cuda")
sets("Client_PlatformVersion", "platform_version", lambda _: b"jaxlib")
sets("Device_GetDescription", "device_description", lambda given: given.device)
sets("DeviceDescription_Id", "id", lambda given: objects[given.device_description].id)
sets("DeviceDescription_Kind", "device_kind", lambda _: b"cpu")
sets(
    "DeviceDescription_ProcessIndex",
    "process_index",
    lambda given: objects[given.device_description].process_index,
)
sets("LoadedExecutable_GetExecutable", "executable", lambda given: given.loaded_executable)
IDLE = """Error_Destroy Error_GetCode Plugin_Initialize Event_Destroy Event_Await Event_OnReady
    Executable_Destroy LoadedExecutable_Destroy Buffer_IsDeleted Buffer_CopyToDevice"""


def table():
    """Return the address of a PJRT_Api."""
    places = re.search(r"enum class Function.*?\{(.*?)\}", ABI, re.DOTALL)[1]
    places = {name: 5 + int(number) for name, number in re.findall(r"(\w+) = (\d+)", places)}
    nothing = ctypes.CDLL(os.environ["PJRT_LIBRARY_PATH"]).do_nothing
    kept.append(api := (ctypes.c_void_p * (max(places.values()) + 1))())
    api[0], api[4] = ctypes.sizeof(api), 81 << 32

    def fill(table):
        for name, function in table.items():
            api[places[name]] = ctypes.cast(function, ctypes.c_void_p)

    fill(dict.fromkeys(IDLE.split(), nothing) | functions)
    # Neither the table nor the client may be destroyed with the module.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(globals().copy()))
    atexit.register(fill, {"Buffer_Destroy": nothing})
    return ctypes.addressof(api)
