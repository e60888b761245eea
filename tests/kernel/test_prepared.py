"""The prepared launchers against their oracle, the full path. A stand-in driver records what each would launch."""

import ast

from support import NVRTC, TESTS, needs, python

pytestmark = needs(NVRTC >= (13, 0), "the cubins of CUDA 13")


def test_a_prepared_launcher_takes_only_what_the_full_path_takes_and_gives_the_same_bytes(two_gpus):
    script = "sys.path.append(sys.argv[1]); import generated_calls; print(dict(generated_calls.compare(range(80))))"
    counts = ast.literal_eval(python(script, TESTS, **two_gpus(*NVRTC)))
    for name in ("arrays", "numbers", "members", "views", "shaped"):
        assert min(counts[name, way] for way in ("fast", "launched", "refused")) > 100, counts


def test_more_kinds_of_call_than_are_kept_are_seldom_prepared(two_gpus):
    script = """
        import ctypes, itertools
        from cudalink.kernel import prepared
        from cudalink.toolchain import driver
        ctypes.c_int.in_dll(driver.open_library(), "argument_sizes").value = 4
        k = Kernel(program("__global__ void k(float, float, float, float, float, float) {}"), "k")
        driver.call("cuCtxPushCurrent", 1)
        prepare, calls = prepared.prepare, []
        prepared.prepare = lambda *given: calls.append(1) or prepare(*given)
        for arguments in itertools.product((1, 1.0), repeat=6):
            k(*arguments, grid=1, block=1)
        print(len(calls), len(k._launcher._prepared))
    """
    assert python(script, **two_gpus(*NVRTC)) == "19 16"


def test_a_default_that_changes_and_members_that_overlap_give_the_same_bytes_at_each_call(two_gpus):
    script = """
        import collections, ctypes, itertools
        from cudalink.toolchain import driver
        ctypes.c_int.in_dll(driver.open_library(), "argument_sizes").value = 8
        driver.call("cuCtxPushCurrent", 1)
        source = "struct B { int a; char b; __device__ B() {} }; struct S { [[no_unique_address]] B b; char c; };"
        source = program(source + "template <class T> __global__ void k(T) {}", std="c++20")
        counted, overlapping = Kernel(source, "k<B>"), Kernel(source, "k<S>")
        for _ in range(2):
            counted(collections.defaultdict(itertools.count(1).__next__), grid=1, block=1)
            print(ctypes.string_at(driver.open_library().last_launch).split()[-1].decode())
            overlapping({"b": bytes(8), "c": 7}, grid=1, block=1)
            print(ctypes.string_at(driver.open_library().last_launch).split()[-1].decode())
    """
    assert python(script, **two_gpus(*NVRTC)).split() == ["0100000001000000", "0000000000070000"] * 2


def test_one_launcher_serves_every_choice_of_optional_tensors_and_follows_each_change(two_gpus):
    script = """
        sys.path.append(sys.argv[1])
        import itertools, types, generated_calls as calls
        from cudalink.toolchain import driver
        driver.call("cuCtxPushCurrent", 1)
        k = Kernel(program("__global__ void k(float *, float *, float *, void *) {}"), "k")
        for is_started in (False, True):
            if is_started:
                calls.pretend_frameworks()
                calls.CURRENT_STREAMS["torch"] = 8
            k(None, None, None, None, grid=1, block=1)
        memory = calls.Memory(types.SimpleNamespace(random=int, randrange=int, choice=max), 0)
        for optional in itertools.product((None, calls.Tensor(memory)), repeat=3):
            k(calls.Tensor(memory), *optional, grid=1, block=1)
        print(len(k._launcher._prepared), flush=True)
        conjugate = calls.Tensor(memory)
        conjugate.dtype, conjugate.is_conj = calls.Dtype("torch.complex64"), lambda: False
        try:
            for _ in range(2):
                k(calls.Tensor(memory), None, None, conjugate, grid=1, block=1)
                conjugate.is_conj = lambda: True
        except InputError as error:
            print("other signs" in str(error))
    """
    first, *others, launchers, launch, is_refused = python(script, TESTS, **two_gpus(*NVRTC)).splitlines()
    assert (first, {*others, launch}) == ("sm_80 on GPU 0 in stream 0", {"sm_80 on GPU 0 in stream 400000000008"})
    assert (launchers, is_refused) == ("3", "True")
