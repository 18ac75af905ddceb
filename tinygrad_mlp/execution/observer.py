"""Observes the user code that runs during a trace, with `sys.monitoring`.

Each callback runs before the instruction that it reports, so state is guarded and copied before
it can change, and an impure call is refused before it happens.
"""

import builtins
import contextlib
import dis
import functools
import gc
import importlib.util
import math
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import errors, kernels
from ..core import thread_state
from ..errors import TraceError, WarmUpRequiredError
from ..nn import Module
from . import purity
from .access_guards import UnguardableError, UnresolvedImport
from .bytecode import Access, AccessKind, find_accesses, find_name_argument, get_nested_code
from .dependencies import ATTRIBUTE_FUNCTION_IDS, REFLECTIVE_FUNCTION_IDS, Dependencies
from .dynamic_scalars import DynamicScalar
from .guards import MISSING, Guard
from .namespace_watcher import watch_namespace
from .purity import Origin, get_origin

type CallChecks = Mapping[tuple[int, int], Callable[[Any], None]]

_TOOL_IDS = (4, 3, 5, 2)  # 0 and 1 are reserved for debuggers and coverage
# User code that these modules call, such as an import hook or a log handler, is not in the step.
_UNOBSERVED_CALLERS = ("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings")
# These treat a tensor differently from a float.
_CONVERSION_NAMES = {"as_tensor", "asarray", "from_numpy", "is_tensor", "scalar_tensor", "tensor"}
# External functions that use a tensor only through its operators, and that call no argument.
_TRANSPARENT_FUNCTIONS = (
    *(
        abs,
        bool,
        dict,
        enumerate,
        float,
        int,
        isinstance,
        list,
        print,
        range,
        sum,
        super,
        tuple,
        zip,
    ),
    *(dict.get, dict.items, dict.keys, dict.values, list.append, list.extend),
    *(function for function in vars(math).values() if type(function) is types.BuiltinFunctionType),
)
_TRANSPARENT_FUNCTION_IDS = frozenset(map(id, _TRANSPARENT_FUNCTIONS))
_OPAQUE_MODULE = re.compile(r"\w+\.(utils|learn|serialization|onnx)\b")  # these may return sizes
_HANDLER_OPCODE = dis.opmap["PUSH_EXC_INFO"]


class _ObserverState(threading.local):
    observer: Observer | None = None


class _Monitor:
    """The process-wide subscription to events, which lasts while any thread is observing."""

    def __init__(self) -> None:
        self.state, self._lock = _ObserverState(), threading.Lock()
        self._tool_id: int | None = None
        self._observer_count, self._was_gc_enabled = 0, False
        self._instrumented: dict[int, types.CodeType] = {}

    @contextlib.contextmanager
    def activate(self, observer: Observer) -> Iterator[None]:
        with self._lock:
            if self._tool_id is None:
                self._tool_id = self._register_tool()
            if not self._observer_count:  # a collection would run unrelated callbacks
                self._was_gc_enabled = gc.isenabled()
                gc.disable()
            self._observer_count += 1
            sys.monitoring.set_events(self._tool_id, sys.monitoring.events.PY_START)
        previous, self.state.observer = self.state.observer, observer
        try:
            yield
        finally:
            self.state.observer = previous
            with self._lock:
                self._observer_count -= 1
                if not self._observer_count:
                    if self._was_gc_enabled:
                        gc.enable()
                    sys.monitoring.set_events(self._tool_id, 0)
                    while self._instrumented:
                        code = self._instrumented.popitem()[1]
                        sys.monitoring.set_local_events(self._tool_id, code, 0)

    def _register_tool(self) -> int:
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool_id = next((n for n in _TOOL_IDS if monitoring.get_tool(n) is None), None)
        if tool_id is None:
            raise TraceError("Tracing needs a sys.monitoring tool id, but 2 to 5 are all in use.")
        monitoring.use_tool_id(tool_id, purity.PACKAGE_NAME)
        monitoring.register_callback(tool_id, events.PY_START, self._on_start)
        monitoring.register_callback(tool_id, events.INSTRUCTION, self._on_instruction)
        monitoring.register_callback(tool_id, events.CALL, self._on_call)
        return tool_id

    def instrument(self, code: types.CodeType) -> None:
        if id(code) not in self._instrumented and self._tool_id is not None:
            self._instrumented[id(code)] = code
            events = sys.monitoring.events
            sys.monitoring.set_local_events(self._tool_id, code, events.INSTRUCTION | events.CALL)

    def _on_start(self, code: types.CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if purity.get_code_origin(code, frame.f_globals) is not Origin.USER:
            return sys.monitoring.DISABLE
        if observer := self.state.observer:
            observer.dispatch(observer.on_start, frame)
        return None

    def _on_instruction(self, code: types.CodeType, offset: int) -> None:
        observer = self.state.observer
        if observer and code.co_code[offset] == _HANDLER_OPCODE:
            observer.dispatch(observer.on_exception_handler, sys._getframe(1))
        if observer and (access := observer.accesses.get(id(code), {}).get(offset)):
            observer.dispatch(observer.on_access, sys._getframe(1), access)
        elif observer and observer.watched_guard and id(code) in observer.accesses:
            observer.dispatch(lambda frame: None, sys._getframe(1))

    def _on_call(self, code: types.CodeType, offset: int, function: Any, argument: Any) -> None:
        if observer := self.state.observer:
            observer.dispatch(observer.on_call, sys._getframe(1), offset, function, argument)


_monitor = _Monitor()


class Observer:
    """Reports the accesses and calls of one run of user code to `dependencies`.

    Args:
        dependencies: receives the accesses.
        call_checks: by code id and offset, functions that validate the callee of a call.
        watched_guard: a guard that the run breaks. `location` stops at the line that does so.
    """

    def __init__(
        self, dependencies: Dependencies, call_checks: CallChecks, watched_guard: Guard | None
    ) -> None:
        self.accesses: dict[int, dict[int, Access]] = {}  # by the id of the code that has started
        self.watched_guard = watched_guard
        self.location: tuple[str, int] | None = None  # of the latest event
        self._dependencies, self._call_checks = dependencies, call_checks
        self._error: BaseException | None = None
        self._known_code: dict[int, types.CodeType] = {}  # whose functions the run may create
        self._entry_frame: types.FrameType | None = None
        self._printing_call: tuple[types.FrameType, int] | None = None
        self._has_seeded_generator = False

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function` under observation. A refusal is raised even if the code catches it."""
        self._entry_frame = sys._getframe()
        try:
            with _monitor.activate(self):
                result = function()
        except Exception:
            if self._error is None:
                raise
        finally:
            self._entry_frame = self._printing_call = None
        if self._error is not None:
            raise self._error from None
        return result

    def dispatch(self, handler: Callable[..., None], frame: types.FrameType, *args: Any) -> None:
        if not thread_state.interpreter.is_tracing or not self._is_in_step(frame):
            return  # an op's forward is not traced, since a replay calls it again
        location = frame.f_code.co_filename, frame.f_lineno
        if not self.watched_guard or self.watched_guard.is_satisfied():
            self.location = location
        try:
            try:
                handler(frame, *args)
            except UnguardableError as error:
                raise error.to_trace_error(location) from None
        except (TraceError, UnresolvedImport) as error:
            self._error = self._error or error
            raise

    def _is_in_step(self, frame: types.FrameType) -> bool:
        """Return False inside printing, logging, an import, a finalizer or a kernel's loader."""
        caller: types.FrameType | None = frame
        while caller is not None and caller is not self._entry_frame:
            if (caller is not frame and self._printing_call == (caller, caller.f_lasti)) or (
                caller.f_code.co_name == "__del__"
            ):
                return False
            module_name = str(caller.f_globals.get("__name__"))
            if module_name.startswith(kernels.__name__):
                return False
            if module_name.startswith(_UNOBSERVED_CALLERS) and (
                purity.get_module_origin(module_name) is Origin.EXTERNAL
            ):
                return False
            caller = caller.f_back
        return True

    def on_start(self, frame: types.FrameType) -> None:
        code, dependencies = frame.f_code, self._dependencies
        if id(code) in dependencies.cached_code_ids:  # the cache must not keep a traced result
            raise WarmUpRequiredError(
                f"{code.co_qualname} has no cached result for its arguments yet."
            )
        if id(code) in self.accesses:
            return
        if id(code) not in dependencies.functions and id(code) not in self._known_code:
            # Only unobserved state, such as a registry in the library, leads to this function.
            for function in gc.get_referrers(code):
                if type(function) is types.FunctionType and function.__code__ is code:
                    dependencies.add_root(function, code.co_qualname)
        self._known_code |= {id(nested): nested for nested in (code, *get_nested_code(code))}
        self.accesses[id(code)] = find_accesses(code)
        _monitor.instrument(code)
        dependencies.start_code(code)

    def on_access(self, frame: types.FrameType, access: Access) -> None:
        dependencies, name = self._dependencies, access.name
        match access.kind:
            case AccessKind.GLOBAL:
                value = dependencies.read_item(frame.f_globals, name, name)
                if value is MISSING:
                    value = dependencies.read_item(watch_namespace(builtins), name, name, True)
                # For a direct call, `on_call` knows which object's attributes are accessed.
                if not (access.is_called and id(value) in ATTRIBUTE_FUNCTION_IDS):
                    dependencies.follow_path(value, access.path)
            case AccessKind.GLOBAL_WRITE:
                dependencies.read_item(frame.f_globals, name, name)
            case AccessKind.LOCAL:
                value = frame.f_locals.get(name, MISSING)
                if isinstance(value, DynamicScalar) and access.path:
                    value.read_array("an attribute of a float")
                dependencies.follow_path(value, access.path)
            case AccessKind.ATTRIBUTE:
                dependencies.add_wildcard_name(name)
            case AccessKind.IMPORT:
                self._on_import(frame, name, *access.path)
            case AccessKind.CLASS_PATTERN:
                dependencies.add_wildcard_name(None)
                for value in frame.f_locals.values():
                    if isinstance(value, DynamicScalar):
                        value.read_array("a match statement")

    def _on_import(self, frame: types.FrameType, name: str, level: int, members: Any) -> None:
        """Guard the imported module. A first import runs outside the trace, which then restarts."""
        package = frame.f_globals.get("__package__")
        name = importlib.util.resolve_name("." * level + name, package) if level else name
        module, members = sys.modules.get(name), members or ()
        if module is None or not vars(module).keys() >= set(members):
            run_import = functools.partial(__import__, name, fromlist=members)
            self._dependencies.request_import((name, members), run_import)
        for module_name in (name, name.partition(".")[0]):
            module = self._dependencies.read_item(sys.modules, module_name, module_name)
            self._dependencies.escape(module)
        for member in members:
            self._dependencies.follow_path(sys.modules.get(name), (member,))

    def on_exception_handler(self, frame: types.FrameType) -> None:
        self._dependencies.has_opaque_code = True

    def _record_callee(self, function: Any, argument: Any) -> None:
        function = function.__func__ if type(function) is types.MethodType else function
        dependencies, origin = self._dependencies, get_origin(function)
        if origin is Origin.LIBRARY:
            module_name, name = purity.get_qualified_name(function)
            dependencies.called_names.add(name)
            dependencies.has_opaque_code |= bool(_OPAQUE_MODULE.match(module_name))
        elif function is len:
            dependencies.has_opaque_code |= not isinstance(argument, list | tuple | dict | Module)
        elif origin is Origin.EXTERNAL and id(function) not in _TRANSPARENT_FUNCTION_IDS:
            dependencies.has_opaque_code = True

    def on_call(self, frame: types.FrameType, offset: int, function: Any, argument: Any) -> None:
        self._record_callee(function, argument)
        if check_call := self._call_checks.get((id(frame.f_code), offset)):
            check_call(function)
        if isinstance(argument, DynamicScalar) and not _accepts_dynamic_scalar(function):
            argument.read_array("a function that takes a float")
        if id(function) in ATTRIBUTE_FUNCTION_IDS:
            self._on_attribute_function(frame, offset, function, argument)
        elif id(function) in REFLECTIVE_FUNCTION_IDS:
            self._dependencies.add_wildcard_name(None)
        elif function is repr or function is str:
            self._dependencies.add_wildcard_name("__repr__")
            if isinstance(argument, Module):
                self._dependencies.read_all_attributes(argument)
        elif function is str.format or function is str.format_map:  # as in "{0.scale}"
            for name in ("__repr__", *re.findall(r"\.([^\W\d]\w*)", argument)):
                self._dependencies.add_wildcard_name(name)
        elif function is os.getenv:
            self._dependencies.add_root(os.environ, "os.environ")
        elif get_origin(function) is Origin.USER and purity.is_pure_callable(function):
            return
        elif purity.is_output_function(function) or (
            purity.is_standard_stream(getattr(function, "__self__", argument))
            and function.__name__ in ("write", "flush")
        ):
            if errors.tolerate_usage_errors:  # under `run`, each call must print, as in PyTorch
                raise UnguardableError("prints or logs")
            self._printing_call = frame, offset
        elif purity.is_generator_constructor(function) and type(argument) is int:
            self._has_seeded_generator = True
        elif not (purity.is_pure_callable(function) or self._is_seeded_draw(function, argument)):
            raise UnguardableError(f"calls {purity.describe_callable(function)}")

    def _on_attribute_function(
        self, frame: types.FrameType, offset: int, function: Any, obj: Any
    ) -> None:
        found = None if function in (vars, dir) else find_name_argument(frame.f_code, offset)
        name = found and (found[1] if found[0] else frame.f_locals.get(found[1]))
        if type(name) is str:
            self._dependencies.follow_path(obj, (name,))
        else:
            self._dependencies.read_all_attributes(obj)

    def _is_seeded_draw(self, method: Any, argument: Any) -> bool:
        """Return whether `method` draws from a generator that this run created from a seed."""
        generator = getattr(method, "__self__", argument)
        modules = [sys.modules.get(name) for name in ("random", "numpy.random")]
        return (
            self._has_seeded_generator
            and purity.is_random_generator_class(type(generator))
            and not self._dependencies.is_tracked(generator)
            and not any(module and generator is module.random.__self__ for module in modules)
            and getattr(method, "__name__", "seed") != "seed"
            and not isinstance(method, type)
        )


def _accepts_dynamic_scalar(function: Any) -> bool:
    """Return whether `function` treats a DynamicScalar as the float that it stands for."""
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if get_origin(function) is Origin.EXTERNAL:
        return any(function is builtin for builtin in (abs, max, min, pow))
    is_function = type(function) is types.FunctionType
    return not (is_function and function.__name__ in _CONVERSION_NAMES)
