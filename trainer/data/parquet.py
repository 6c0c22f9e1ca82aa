"""Rows from a Parquet file.

Parquet compresses, and stores a repeated text once, so a small file can hold a huge table. The size of each part
is therefore checked before the part is turned into Python values.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError
from rollout.limits import LARGEST_RAW_ROW, MAX_TEXT


def read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        groups = (_batches(path, metadata, number) for number in range(metadata.num_row_groups))
        rows = (row for batches in groups for batch in batches for row in _in_parts(path, batch))
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(
            f"{path} cannot be read as Parquet ({error}). Correct the path, or write it again."
        ) from None


def _batches(path: Path, metadata: Any, number: int) -> Iterator[Any]:
    """The batches of one row group. A text that many rows share stays in Arrow's dictionary, and is held once."""
    import pyarrow.parquet

    group = metadata.row_group(number)
    columns = list(map(group.column, range(group.num_columns)))
    size = sum(max(column.total_uncompressed_size, column.num_values) for column in columns)
    fitting = LARGEST_RAW_ROW * max(group.num_rows, 1) // max(size, 1)
    if not fitting:
        raise _too_large(path)
    shared = [
        column.path_in_schema
        for column in columns
        if column.has_dictionary_page and not any(name.startswith("DELTA") for name in column.encodings)
    ]
    with pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=shared) as file:
        yield from file.iter_batches(min(fitting, 1024), [number])


def _too_large(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} has a row of over {LARGEST_RAW_ROW} bytes, and the limit is {MAX_TEXT}. Keep large data in files."
    )


def _in_parts(path: Path, batch: Any) -> Iterator[dict[str, Any]]:
    """The batch's rows. It is halved until each part is small enough to turn into Python values."""
    if sum(map(_expanded_bytes, batch.columns)) <= LARGEST_RAW_ROW:
        yield from _python_rows(path, batch)
    elif len(batch) == 1:
        raise _too_large(path)
    else:
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from _in_parts(path, half)


def _expanded_bytes(array: Any) -> int:
    """The size that an array will have once each row has its own copy of the texts that rows share."""
    import pyarrow
    import pyarrow.compute

    match array:
        case pyarrow.DictionaryArray() if array.type.value_type in (pyarrow.string(), pyarrow.binary()):
            return int(pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0)
        case pyarrow.StructArray():
            return sum(map(_expanded_bytes, array.flatten()))
        case pyarrow.MapArray():
            return _expanded_bytes(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
        case pyarrow.ListArray() | pyarrow.LargeListArray() | pyarrow.FixedSizeListArray():
            return _expanded_bytes(array.flatten())
    return int(array.nbytes)


def _python_rows(path: Path, batch: Any) -> Iterator[dict[str, Any]]:
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = column.cast(_in_microseconds(column.type), safe=False).to_pylist()
        except (ValueError, OverflowError) as error:
            raise ConfigError(f"{path}: the column {name!r} cannot be read ({error}). Remove it.") from None
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _in_microseconds(kind: Any) -> Any:
    """The Arrow type without its dictionaries, and without nanoseconds, which pandas writes and Python lacks."""
    import pyarrow

    def inner(field: Any) -> Any:
        return field.with_type(_in_microseconds(field.type))

    match kind:
        case pyarrow.DictionaryType():
            return _in_microseconds(kind.value_type)
        case pyarrow.TimestampType(unit="ns"):
            return pyarrow.timestamp("us", kind.tz)
        case pyarrow.DurationType(unit="ns"):
            return pyarrow.duration("us")
        case pyarrow.Time64Type(unit="ns"):
            return pyarrow.time64("us")
        case pyarrow.StructType():
            return pyarrow.struct(map(inner, kind))
        case pyarrow.MapType():
            return pyarrow.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
        case pyarrow.ListType() | pyarrow.LargeListType() | pyarrow.FixedSizeListType():
            return pyarrow.large_list(inner(kind.value_field))
    return kind
