"""Remembers what pure maps give, inside the pipeline, by two 64-bit hashes of what they read."""

from typing import Any

import tensorflow as tf

from keras_perfkit.internals.tf_subgraphs import Subgraphs
from keras_perfkit.repairing.costs import bytes_of
from keras_perfkit.repairing.file_stamps import Stamp, stamps_of
from keras_perfkit.repairing.rebuilding import after_all_effects, either
from keras_perfkit.system.memory_budget import Holder, memory_is_short, room_bytes

_BYTES_ROUND_A_TENSOR = 150
# Others may need the rest before the next pass.
_SHARE_OF_THE_ROOM = 0.5


class Memo(Holder):
    """Counts what the graph stores, and tells it between passes how much more it may."""

    def __init__(self) -> None:
        super().__init__()
        with tf.device("CPU:0"):
            self._held, self._limit, self._hits = (
                tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(3)
            )
        self._tables: list[tuple[Any, Any]] = []
        self._passes_without_a_hit = 0

    def begin_pass(self) -> None:
        """What nothing has asked for in two passes is dropped, and no more is stored."""
        self.end_pass()
        has_hits = bool(self._hits.numpy())
        self._passes_without_a_hit += bool(self.bytes_held) and not has_hits
        is_fruitless = self._passes_without_a_hit >= 2 and not has_hits
        if self.bytes_held and (is_fruitless or memory_is_short()):
            self.clear()
        self.bytes_promised = 0 if is_fruitless else int(_SHARE_OF_THE_ROOM * max(room_bytes(), 0))
        self._limit.assign(self.bytes_held + self.bytes_promised)

    def end_pass(self) -> None:
        self.bytes_held, self.bytes_promised = int(self._held.numpy()), 0

    def clear(self) -> None:
        for table, no_values in self._tables:
            _empty(table, no_values)
        self._held.assign(0)
        self.bytes_held = 0

    def _store_if_there_is_room(self, tensors: list[Any], store: Any) -> Any:
        size = tf.add_n([bytes_of(each) + _BYTES_ROUND_A_TENSOR for each in tensors])

        def add() -> Any:
            with tf.control_dependencies([*store(), self._held.assign_add(size, read_value=False)]):
                return tf.constant(True)

        return tf.cond(self._held + size <= self._limit, add, lambda: False)

    def _count_hit(self) -> Any:
        return self._hits.assign_add(1, read_value=False)


class ElementMemo(Memo):
    """For a function of whole elements. The content of a file that it reads is in the key.

    While no file's stamp changes between passes, results are also found without reading any.
    """

    def __init__(self, function: Any) -> None:
        super().__init__()
        self._graph, self._subgraphs = function.graph, Subgraphs(function.graph)
        ops = function.graph.get_operations()
        self._reads = [op for op in ops if op.type == "ReadFile"]
        self._checks = [op.name for op in ops if op.type != "ReadFile" and op.op_def.is_stateful]
        self._stamps: dict[bytes, Stamp] = {}
        with tf.device("CPU:0"):
            none = tf.raw_ops.OptionalNone()[None][:0]
            self._tables = [
                (_new_table(each.dtype), each) for each in (none, none, tf.zeros(0, tf.string))
            ]
        self._by_content, self._by_name, self._paths = (table for table, _ in self._tables)

    def begin_pass(self) -> None:
        super().begin_pass()
        export = tf.raw_ops.LookupTableExportV2
        _, paths = export(table_handle=self._paths, Tkeys=tf.int64, Tvalues=tf.string)
        paths = paths.numpy().tolist()
        before, self._stamps = self._stamps, dict(zip(paths, stamps_of(paths), strict=True))
        if before != self._stamps or None in before.values():
            _empty(*self._tables[1])

    def __call__(self, *inputs: Any) -> list[Any]:
        given = dict(zip((each.name for each in self._graph.inputs), inputs, strict=False))
        texts = [each if _is_one_text(each) else tf.io.serialize_tensor(each) for each in inputs]
        if not self._reads:
            return self._for_content(given, texts)[:-1]

        def read(store: Any) -> list[Any]:
            names = [each.name for op in self._reads for each in (*op.inputs, *op.outputs)]
            values = self._subgraphs.run(given, names)
            paths, contents = tf.stack(values[::2]), values[1::2]
            with_files = given | dict(zip(names[1::2], contents, strict=True))
            *outputs, is_held = self._for_content(with_files, [*texts, *contents])

            def add() -> Any:
                insert = tf.raw_ops.LookupTableInsertV2
                noted = insert(table_handle=self._paths, keys=_hashes(paths), values=paths)
                with tf.control_dependencies([noted]), tf.control_dependencies(store(outputs)):
                    return tf.constant(True)

            # The tensors are shared, so this takes next to no room.
            tf.cond(is_held, add, lambda: False)
            return outputs

        return self._looked_up(self._by_name, texts, read)

    def _for_content(self, given: dict[str, Any], texts: list[Any]) -> list[Any]:
        """The outputs, and then whether they are held."""

        def compute(store: Any) -> list[Any]:
            names = [each.name for each in self._graph.outputs]
            outputs = self._subgraphs.run(given, names, self._checks)
            with after_all_effects():
                return [*outputs, self._store_if_there_is_room(outputs, lambda: store(outputs))]

        return self._looked_up(self._by_content, texts, compute, True)

    def _looked_up(self, table: Any, texts: list[Any], make: Any, *further: Any) -> list[Any]:
        """What `table` has for `texts`, and `further` values. Or else `make(store)`."""
        raw, (key, proof) = tf.raw_ops, _element_hashes(texts)
        types = [tf.int64, *(each.dtype for each in self._graph.outputs)]
        nothing = raw.OptionalFromValue(components=[~proof, *(tf.zeros([], t) for t in types[1:])])
        found = raw.LookupTableFindV2(table_handle=table, keys=key, default_value=nothing)
        found.set_shape([])
        stored_proof, *stored = raw.OptionalGetValue(
            optional=found, output_types=types, output_shapes=[None] * len(types)
        )
        stored_proof.set_shape([])

        def store(outputs: list[Any]) -> list[Any]:
            entry = raw.OptionalFromValue(components=[proof, *outputs])
            return [raw.LookupTableInsertV2(table_handle=table, keys=key, values=entry)]

        def recall() -> list[Any]:
            self._count_hit()
            return [*stored, *map(tf.constant, further)]

        return either(stored_proof == proof, recall, lambda: make(store))


class RowMemo(Memo):
    """For a function of shuffled batches, which never come again though their rows do.

    It answers only after several known batches have shown that a row's result is its own.
    """

    DTYPES = (tf.bool, tf.int32, tf.int64, tf.float32, tf.float64, tf.string)
    _BATCHES_CHECKED = 8

    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function = function
        # No table holds truth values.
        dtypes = (tf.int32 if each.dtype == tf.bool else each.dtype for each in function.outputs)
        sizes = (each.shape[1:].num_elements() for each in function.outputs)
        forms = [(tf.int64, 1), *zip(dtypes, sizes, strict=True)]
        with tf.device("CPU:0"):
            self._checks = tf.Variable([0, 0], trainable=False, dtype=tf.int64)  # passed, failed
            for dtype, size in forms:
                table = tf.raw_ops.AnonymousMutableHashTableOfTensors(
                    key_dtype=tf.int64, value_dtype=dtype, value_shape=[size]
                )
                self._tables.append((table, tf.zeros([0, size], dtype)))

    def __call__(self, *inputs: Any) -> list[Any]:
        raw, tables = tf.raw_ops, self._tables
        keys, proofs = _row_hashes(inputs)

        def find(table: Any, none: Any) -> Any:
            default = tf.zeros(none.shape[1:], none.dtype)
            return raw.LookupTableFindV2(table_handle=table, keys=keys, default_value=default)

        def remembered() -> list[Any]:
            pairs = zip(tables[1:], self._function.outputs, strict=True)
            return [tf.cast(tf.reshape(find(*t), [-1, *o.shape[1:]]), o.dtype) for t, o in pairs]

        def recall() -> list[Any]:
            self._count_hit()
            return remembered()

        def computed(rows: Any = None) -> list[Any]:
            picked = inputs if rows is None else (tf.gather(each, rows) for each in inputs)
            return list(tf.nest.flatten(self._function(*picked)))

        def store(outputs: list[Any]) -> list[Any]:
            inserts: list[Any] = []
            # The proofs go last, since they say that a row is there.
            for (table, none), each in reversed(list(zip(tables, [proofs, *outputs], strict=True))):
                values = tf.cast(tf.reshape(each, [-1, none.shape[1]]), none.dtype)
                with tf.control_dependencies(inserts):
                    inserts += [
                        raw.LookupTableInsertV2(table_handle=table, keys=keys, values=values)
                    ]
            return inserts

        def note(has_passed: Any) -> Any:
            self._checks.assign_add(tf.cast([has_passed, ~has_passed], tf.int64), read_value=False)
            return has_passed

        def check(outputs: list[Any]) -> Any:
            self._count_hit()
            # A batch of another size might raise, and nothing could catch that here.
            first = tf.zeros_like(keys)
            alone = zip(computed(first), (tf.gather(x, first) for x in outputs), strict=True)
            pairs = [*zip(remembered(), outputs, strict=True), *alone]
            return note(tf.reduce_all([_is_same(*each) for each in pairs]))

        def compute() -> list[Any]:
            outputs = computed()
            has_rows = tf.reduce_all([tf.shape(each)[0] == tf.size(keys) for each in outputs])
            tf.case(
                [
                    (failed > 0, lambda: tf.constant(False)),
                    (~has_rows, lambda: note(has_rows)),
                    (is_known, lambda: check(outputs)),
                ],
                lambda: self._store_if_there_is_room([proofs, *outputs], lambda: store(outputs)),
            )
            return outputs

        is_known = tf.reduce_all(tf.reshape(find(*tables[0]), [-1]) == proofs)
        passed, failed = tf.unstack(self._checks.read_value())
        is_trusted = (passed >= self._BATCHES_CHECKED) & (failed == 0)
        return either(is_known & is_trusted, recall, compute)


def _new_table(dtype: Any) -> Any:
    return tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int64, value_dtype=dtype)


def _empty(table: Any, no_values: Any) -> None:
    tf.raw_ops.LookupTableImportV2(table_handle=table, keys=tf.zeros(0, tf.int64), values=no_values)


def _is_one_text(tensor: Any) -> bool:
    return bool(tensor.dtype == tf.string and tensor.shape.rank == 0)


def _element_hashes(texts: list[Any]) -> list[Any]:
    """A row of hashes is hashed again, so that no two ways to split a text are the same."""
    texts = tf.stack(texts)
    both = tf.fingerprint(tf.concat([texts, tf.strings.join(["salt", texts])], 0))
    return list(tf.unstack(_hashes(tf.reshape(both, [2, -1]))))


def _hashes(rows: Any) -> Any:
    return tf.bitcast(tf.fingerprint(rows), tf.int64)


def _row_hashes(tensors: tuple[Any, ...]) -> tuple[Any, Any]:
    """With the size of the batch, on which a result may depend."""
    count = tf.shape(tensors[0])[0]
    parts = [tf.bitcast(tf.fill([count], count), tf.uint8)]
    for tensor in tensors:
        if tensor.dtype == tf.string:
            parts += [tf.fingerprint(tensor), tf.fingerprint(tf.strings.join(["salt", tensor]))]
        else:
            numbers = tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tensor
            parts.append(tf.reshape(tf.bitcast(numbers, tf.uint8), [count, -1]))
    content = tf.concat(parts, 1)
    return _hashes(content), _hashes(tf.pad(content, [[0, 0], [5, 0]], constant_values=1))


def _is_same(one: Any, other: Any) -> Any:
    def have_the_same_values() -> Any:
        if not one.dtype.is_floating:
            return tf.reduce_all(one == other)
        return tf.reduce_all(tf.abs(one - other) <= 1e-6 * tf.reduce_max(tf.abs(other)))

    have_one_shape = tf.reduce_all(tf.shape(one) == tf.shape(other))
    return tf.cond(have_one_shape, have_the_same_values, lambda: False)
