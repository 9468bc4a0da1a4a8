"""Turns a source's tensors into parameters: cuts out a rank's share, packs matrices, and applies an adapter."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import accumulate, chain

import torch
from torch import Tensor, nn

from diffulex.contract.errors import UsageError
from diffulex.kernels.formats import Format, Kind
from diffulex.kernels.matrix import Matrix, Tiled, chunks, frozen
from diffulex.kernels.reordered import Reordered
from diffulex.loading.lora import LoRA, LowRank
from diffulex.loading.source import Index, TensorSource, some_of
from diffulex.loading.tensor_files import Coded
from diffulex.models.adapters import OWN, LoRALinear
from diffulex.models.reader import MatrixPlace, Places, Submatrix, VectorPlace
from diffulex.models.shard import Shard


class Weights:
    """Modules ask for their parameters as they are built, so nothing is allocated twice or initialised in vain."""

    def __init__(
        self,
        source: TensorSource,
        device: torch.device,
        dtype: torch.dtype,
        shard: Shard,
        adapter: LoRA | None = None,
        merge_adapter: bool = False,
        quantization: Kind | None = None,
        coded: Mapping[str, Coded | None] | None = None,
    ) -> None:
        """`coded` has a quantised checkpoint's matrices by name, with None for those that an adapter has changed."""
        self.device = device
        self.dtype = dtype
        self.shard = shard
        self._source = source
        self._adapter = adapter
        self._merge_adapter = merge_adapter
        self._format = Format(quantization, rounds_inputs=True) if quantization else Format.of(dtype)
        self._coded = coded or {}
        self._used: set[str] = set()
        self.places: dict[str, list[MatrixPlace | VectorPlace]] = defaultdict(list)
        self.expanded: dict[str, Matrix] = {}
        """The matrices of a quantised checkpoint that had to be held as floats, each under the path of one part."""

    def __contains__(self, name: str) -> bool:
        return name in self._source.names

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def copy(self, name: str, shape: tuple[int, ...], index: Index, out: Tensor) -> Tensor:
        self._used.add(name)
        self._source.copy(name, shape, index, out)
        return out

    def vector(self, name: str, length: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        parameter = frozen(self.copy(name, (length,), (slice(0, length),), self.empty(length, dtype=dtype)))
        self.places[name].append(VectorPlace(parameter, 0, slice(0, length), (length,)))
        return parameter

    def table(self, part: Submatrix) -> Matrix:
        """An embedding, as the source has it."""
        return self._matrix([[part]], [[None]])

    def are_equal(self, one: Submatrix, other: Submatrix) -> bool:
        runs = chunks(one.index[0], one.shape[1])
        return all(torch.equal(self._rows(one, rows, self.dtype), self._rows(other, rows, self.dtype)) for rows in runs)

    def is_replaced(self, name: str) -> bool:
        return self._adapter is not None and self._adapter.replaces(name)

    def stack(self, experts: Sequence[Sequence[Submatrix]]) -> Matrix:
        """Each expert's parts, joined. The grouped product has no low-rank path, so an adapter is always merged."""
        changes = [[self._change(part) for part in parts] for parts in experts]
        for part, change in zip(chain(*experts), chain(*changes), strict=True):
            if change is not None and change.bias is not None:
                raise UsageError(f"The adapter's lora_bias is not supported on {part.path}, which can't have a bias.")
        return self._matrix(experts, changes, stacked=True)

    def linear(self, *parts: Submatrix, bias: bool = False, dtype: torch.dtype | None = None) -> LoRALinear:
        """One layer whose output is the parts' outputs, side by side. With a `dtype` it is never quantised."""
        changes = [self._change(part) for part in parts]
        merge = self._merges(parts)
        matrix = self._matrix([parts], [changes if merge else [None] * len(parts)], dtype)
        return self._layer(matrix, parts, changes, bias, dtype or self.dtype, merge)

    def tied_linear(self, part: Submatrix, embedding: Submatrix, table: Matrix) -> LoRALinear:
        """A layer that shares the embedding's table, unless a merged adapter changes it."""
        change, merge = self._change(part), self._merges([embedding])
        if change is not None and merge:
            table = self._matrix([[embedding]], [[change]])
        return self._layer(table, [part], [change], False, self.dtype, merge)

    def rewrite(self, places: Places) -> None:
        """Write the source over the weights of a model that has been built, in place."""
        for name in self._source.names:
            for place in places[name]:
                if isinstance(place, VectorPlace):
                    length = place.kept.stop - place.kept.start
                    self.copy(name, place.shape, (place.kept,), place.parameter[place.start : place.start + length])
                elif self._is_as_held(place):
                    self._transfer(*place)
                else:
                    self._fill(*place, None)

    def check_all_used(self, ignored: Sequence[str]) -> None:
        unused = (name for name in self._source.names if name not in self._used and not self._is_filler(name))
        if left := [name for name in unused if not any(fnmatchcase(name, pattern) for pattern in ignored)]:
            raise UsageError(
                f"The checkpoint has tensors that the model has no place for: {some_of(left)}. "
                "Its config.json or model_name may belong to another model."
            )

    def _is_filler(self, name: str) -> bool:
        """Some writers of GPTQ give every quantised layer a bias, of zeros where it has none."""
        weight = f"{name.removesuffix('.bias')}.weight"
        if weight not in self._coded or weight not in self.places:
            return False
        length = self.places[weight][0].shape[0]
        return not self.copy(name, (length,), (slice(0, length),), self.empty(length)).any()

    def _change(self, part: Submatrix) -> LowRank | None:
        if self._adapter is None or part.stack:
            return None
        return self._adapter.take(part.path, part.shape)

    def _merges(self, parts: Sequence[Submatrix]) -> bool:
        """Rounding a checkpoint's quantised weights again would lose most of an adapter, so there it runs apart."""
        return self._merge_adapter and self._stored_format(parts) is None

    def _stored_format(self, parts: Sequence[Submatrix]) -> Format | None:
        """The one format that holds all these parts as a quantised checkpoint has them, if it saves memory."""
        found = [(self._coded.get(f"{part.path}.weight"), part.index[1]) for part in parts]
        formats = {coded.format.narrowed(columns) if coded else None for coded, columns in found}
        format = formats.pop() if len(formats) == 1 else None
        return None if format and format.is_float and self.dtype != torch.float32 else format

    def _is_as_held(self, place: MatrixPlace) -> bool:
        is_alike = self._stored_format([place.part]) == replace(place.matrix.format, eight_bit_inputs=False)
        return is_alike and is_in_order(place, self._coded_of(place.part))

    def _coded_of(self, part: Submatrix) -> Coded:
        """For a part that has a stored format. Asking for none of its rows checks its shape."""
        name = f"{part.path}.weight"
        self.copy(name, part.shape, (slice(0, 0), part.index[1]), self.empty(0, part.size[1]))
        coded = self._coded[name]
        assert coded is not None
        return coded

    def _is_quantized(self, part: Submatrix) -> bool:
        name = f"{part.path}.weight"
        return name in self._coded and ((coded := self._coded[name]) is None or not coded.format.is_float)

    def _matrix(
        self,
        layers: Sequence[Sequence[Submatrix]],
        changes: Sequence[Sequence[LowRank | None]],
        dtype: torch.dtype | None = None,
        stacked: bool = False,
    ) -> Matrix:
        every = list(chain(*layers))
        stored = None if dtype or any(chain(*changes)) else self._stored_format(every)
        format = Format.of(dtype) if dtype else stored or self._format
        outputs, inputs = sum(part.size[0] for part in layers[0]), layers[0][0].size[1]
        experts = len(layers) if stacked else None
        if stored and any(self._coded_of(part).groups is not None for part in every):
            groups = [
                torch.stack([_groups(p, self._coded_of(p)) for p in parts]) for parts in zip(*layers, strict=True)
            ]
            joined = [(part.size[0], each[:, part.index[1]]) for part, each in zip(layers[0], groups, strict=True)]
            matrix: Matrix = Reordered(joined, format, experts, self.device)
        else:
            matrix = Matrix(outputs, inputs, format, experts=experts, device=self.device)
        for index, parts in enumerate(layers):
            start = 0
            for part, change in zip(parts, changes[index], strict=True):
                place = MatrixPlace(matrix, start, index if stacked else None, part)
                self.places[part.path if part.stack else f"{part.path}.weight"].append(place)
                if stored:
                    self._transfer(*place)
                else:
                    self._fill(*place, change)
                start += part.size[0]
        if not stored and (quantized := next(filter(self._is_quantized, every), None)):
            self.expanded[quantized.path] = matrix
        return matrix

    def _transfer(self, matrix: Matrix, start: int, expert: int | None, part: Submatrix) -> None:
        """Copy a quantised checkpoint's rows without decoding them."""
        (kept, columns), coded = part.index, self._coded_of(part)
        for rows in chunks(kept, part.shape[1]):
            first, planes = start + rows.start - kept.start, coded.rows(rows.start, rows.stop)
            if isinstance(matrix, Reordered):
                matrix.adopt(first, planes, _groups(part, coded), expert, columns)
            else:
                matrix.store(first, coded.format.narrow(planes, columns, matrix.format.group), expert)

    def _fill(self, matrix: Matrix, start: int, expert: int | None, part: Submatrix, change: LowRank | None) -> None:
        kept, columns = part.index
        if change is None and matrix.format.is_float and not isinstance(matrix.layout, Tiled):
            planes = matrix.layout.get(matrix, slice(start, start + part.size[0]), expert)
            self._read(part, kept, columns, planes["values"])
            if not matrix.is_plain(planes["values"].dtype):  # An opaque layout gave a copy.
                matrix.store(start, planes, expert)
            return
        # A file gives a stacked expert whole, however few of its rows are wanted.
        for rows in [kept] if part.stack else chunks(kept, part.shape[1]):
            weight, first = self._rows(part, rows, torch.float32), rows.start - kept.start
            if change is not None:
                weight.addmm_(change.up[rows].to(self.device), change.down.to(self.device), alpha=change.scale)
            matrix.write(start + first, weight, expert, columns)

    def _rows(self, part: Submatrix, rows: slice, dtype: torch.dtype) -> Tensor:
        out = self.empty(rows.stop - rows.start, part.shape[1], dtype=dtype)
        self._read(part, rows, slice(0, part.shape[1]), out)
        return out

    def _read(self, part: Submatrix, rows: slice, columns: slice, out: Tensor) -> None:
        if part.stack is None:
            self.copy(f"{part.path}.weight", part.shape, (rows, columns), out)
        else:
            expert, count = part.stack
            self.copy(part.path, (count, *part.shape), (slice(expert, expert + 1), rows, columns), out[None])

    def _layer(
        self,
        matrix: Matrix,
        parts: Sequence[Submatrix],
        changes: Sequence[LowRank | None],
        bias: bool,
        dtype: torch.dtype,
        merged: bool,
    ) -> LoRALinear:
        # Ranks that split the columns add up their outputs, and a bias must count once.
        offsets, adds_bias = None, parts[0].kept_columns is None or self.shard.rank == 0
        folded = changes if merged else [None] * len(parts)
        if bias or any(change and change.bias is not None for change in folded):
            whole = torch.cat([self._bias(*each, stored=bias) for each in zip(parts, folded, strict=True)])
            offsets = whole.to(dtype) * adds_bias
        layer = LoRALinear(matrix, offsets, parts, dtype, adds_bias)
        apart = {part.path: change for part, change in zip(parts, changes, strict=True) if change and not merged}
        layer.reserve(OWN, {path: change.size for path, change in apart.items()})
        layer.write(OWN, {(path, factor): each for path in apart for factor, each in apart[path].factors.items()})
        if bias and layer.bias is not None:
            for part, start in zip(parts, accumulate((part.size[0] for part in parts), initial=0), strict=False):
                kept = part.index[0] if adds_bias else slice(0, 0)
                self.places[f"{part.path}.bias"].append(VectorPlace(layer.bias, start, kept, part.shape[:1]))
        return layer

    def _bias(self, part: Submatrix, change: LowRank | None, stored: bool) -> Tensor:
        bias = self.empty(part.size[0], dtype=torch.float32).zero_()
        if stored:
            self.copy(f"{part.path}.bias", part.shape[:1], part.index[:1], bias)
        if change is None or change.bias is None:
            return bias
        return bias + change.scale * change.bias[part.index[0]].to(bias)


def is_in_order(place: MatrixPlace, coded: Coded) -> bool:
    """Whether the groups of a checkpoint's matrix lie as the place holds them, if both have groups."""
    matrix, start, expert, part = place
    if isinstance(matrix, Reordered) and coded.format.group:
        return matrix.suits(start, _groups(part, coded)[part.index[1]], expert)
    return coded.groups is None or matrix.format.group is None


def _groups(part: Submatrix, coded: Coded) -> Tensor:
    """The group of each of the whole matrix's inputs."""
    inputs = part.shape[1]
    return torch.arange(inputs) // (coded.format.group or inputs) if coded.groups is None else coded.groups
