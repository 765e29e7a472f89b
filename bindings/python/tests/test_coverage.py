"""Fails when the header has a function, a field or an enum value that the binding lacks."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import libattn
from libattn import _keywords, _types

BINDING = Path(__file__).parents[1]
COMMENTS = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
HEADER = COMMENTS.sub("", (BINDING.parents[1] / "include/attn/attn.h").read_text())
NATIVE = COMMENTS.sub("", "".join(path.read_text() for path in (BINDING / "native").iterdir()))
PYTHON = "".join(path.read_text() for path in (BINDING / "libattn").glob("*.py"))
STRUCTS = {
    name: set(re.findall(r"(\w+)(?:\[\d+\])?;", body)) - {"struct_size", "reserved", "reserved_2"}
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.DOTALL)
}
RUN_ARRAYS = re.findall(
    r"^  ATTN_PER_\w+\((\w+)", (BINDING.parents[1] / "src/base/run_arrays.h").read_text(), re.M
)


def fields_that_native_code_sets(struct):
    if source := {f"attn_{n}_args": f"{n}.cpp" for n in ("write", "recur", "select")}.get(struct):
        return set(re.findall(r"\bargs\.(\w+)", (BINDING / "native" / source).read_text()))
    variable, rest = re.search(
        rf"auto (\w+) = sized<{struct}>\(\);(.*?)\n}}", NATIVE, re.S
    ).groups()
    return set(re.findall(rf"\b{variable}\.(\w+)", rest))


def fields_in_binding(struct):
    if struct == "attn_plan_desc":
        return set(libattn.PlanDesc.__annotations__)
    if struct == "attn_recur_desc":
        return set(libattn.RecurDesc.__annotations__)
    if struct == "attn_select_desc":
        return set(libattn.SelectDesc.__annotations__)
    if struct == "attn_backend_desc":
        return {"device_type", "device_index", *inspect.signature(libattn.Backend).parameters}
    if struct == "attn_device_info":
        return set(vars(libattn.Backend("cpu", threads=1)))
    if struct == "attn_kernel_info":
        return {field.name for field in dataclasses.fields(libattn.KernelInfo)}
    if struct == "attn_fault":
        return set(libattn.MetadataError.__annotations__)
    if struct == "attn_run_args":
        parts = ("", "_bytes", "_token_stride", "_head_stride")
        return fields_that_native_code_sets(struct) | {a + b for a in RUN_ARRAYS for b in parts}
    return fields_that_native_code_sets(struct)


def test_the_header_was_understood():
    assert len(STRUCTS) == HEADER.count("uint32_t struct_size;") > 10
    assert {"q", "block_indices_head_stride"} < STRUCTS["attn_run_args"]


def test_every_function_is_called():
    functions = re.findall(r"ATTN_API [\w *]+?(attn_\w+)\(", HEADER)
    assert "attn_run" in functions
    assert [name for name in functions if not re.search(rf"\b{name}\b", NATIVE + PYTHON)] == []


@pytest.mark.parametrize("struct", STRUCTS)
def test_every_field_is_bound(struct):
    assert STRUCTS[struct] - fields_in_binding(struct) == set()


@pytest.mark.parametrize(
    ("method", "keywords", "readers"),
    [
        (libattn.Cache, _keywords.CacheDesc, "Cache::read_view"),
        (libattn.Cache.write, _keywords.WriteArgs, "read_new_tokens|read_rotary|read_norms"),
        (libattn.Cache.gather, _keywords.GatherArgs, "Cache::gather|Arguments::page_table"),
        (libattn.Cache.copy, _keywords.CopyArgs, "Cache::copy"),
        (libattn.Plan.schedule, _keywords.Batch, "read_batch"),
        (libattn.Step.run, _keywords.RunArgs, "read_run|read_capture|Step::run"),
        (libattn.SelectStep.run, _keywords.SelectArgs, "read_select|Arguments::page_table"),
        (libattn.Backend.merge, _keywords.MergeArgs, "Backend::merge"),
        (
            libattn.RecurStep.run,
            _keywords.RecurArgs,
            "read_recur_tokens|read_recur_weights|read_recur_slots",
        ),
    ],
)
def test_every_argument_that_native_code_reads_is_declared(method, keywords, readers):
    bodies = re.findall(rf"^\S[^\n]* (?:{readers})\([^;]*?{{.*?\n}}", NATIVE, re.S | re.M)
    assert len(bodies) == len(readers.split("|"))
    read = set(re.findall(r'\("(\w+)"', "".join(bodies)))
    for table, names in re.findall(r"TableNames (k\w+)\{(.*?)\}", NATIVE, re.S):
        if table in "".join(bodies) or (table == "kPageTable" and "page_table" in readers):
            read |= set(re.findall(r'"(\w+)"', names))
    if "for_each_run_array" in "".join(bodies):
        read |= set(RUN_ARRAYS)
    assert read and read <= {*inspect.signature(method).parameters, *keywords.__annotations__}


def test_every_dtype_has_a_name():
    codes = {int(code) for code in re.findall(r"ATTN_DTYPE_\w+ = (\d+)", HEADER)}
    assert codes - {0} == set(_types.DTYPE_NAMES)


def test_the_version_is_the_headers():
    parts = re.findall(r"#define ATTN_VERSION_[A-Z]+ (\d+)", HEADER)
    assert libattn.__version__ == ".".join(parts)
