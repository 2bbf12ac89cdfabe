"""Prepare a stored context for the readout, and apply the readout to batches of queries."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.gaussian_process.decoders import Decoder
from tabgrow.backbones.gaussian_process.features import FeatureMap
from tabgrow.backbones.gaussian_process.kernel import Coordinates, Kernel, Scales, augment_points
from tabgrow.backbones.gaussian_process.kernel_sums import KernelSums, Queries, compute_kernel_sums
from tabgrow.backbones.gaussian_process.likelihoods import make_likelihood
from tabgrow.backbones.gaussian_process.readout import Readout
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.partition import Router
from tabgrow.backbones.protocol import Context, Support
from tabgrow.utils.threads import parallel_map

type ReadoutFunction = Callable[[KernelSums, Context, Decoder], Tensor]

ELEMENTS_PER_BATCH = 2**18  # of the largest matrix, so that it fits in the CPU cache
MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 1024
MAX_BLOCK_ELEMENTS = 2**23  # of the queries' coordinates and sums, for a large support
MAX_SERIAL_QUERIES = 32  # with more, partitions are predicted in parallel

# The entries whose size grows with the support, and of which a query reads only a few rows.
_PER_ROW_KEYS = (
    ContextKey.PARTITION_ALPHAS,
    ContextKey.LOO_VARIANCE,
    ContextKey.LOO_LOSS,
    ContextKey.LOO_RESIDUAL,
    ContextKey.SITE_MEANS,
    ContextKey.SITE_NOISE,
)


def get_features(context: Context) -> FeatureMap:
    return FeatureMap(*(context[name] for name in FeatureMap._fields))


def get_kernel(context: Context) -> Kernel:
    return Kernel(*(context[name] for name in Kernel._fields))


def embed_rows(context: Context, x: Tensor) -> Tensor:
    """Return the coordinates (row, dimension) in which the kernel measures distances."""
    context = _cast_context(context, x.dtype)
    return _compute_coordinates(context, x).to_embedding(Scales(*context[ContextKey.SCALES]))


def prepare_context(
    support: Support, context: Context, decoder: Decoder, dtype: torch.dtype
) -> Context:
    """Return `context` with the entries that the readout needs, which are too large to store.

    For a large support they cover only the landmarks. A partition's rows are added on demand.
    """
    context = _cast_context(context, dtype)
    likelihood = make_likelihood(support, dtype)
    context[ContextKey.BASELINE] = likelihood.baseline
    context[ContextKey.ROW_WEIGHT] = likelihood.weight
    context[ContextKey.MEAN_ABSOLUTE_RESIDUAL] = context[ContextKey.LOO_RESIDUAL].abs().mean()

    indices = context.get(ContextKey.LANDMARK_INDICES, slice(None))
    coordinates = _compute_coordinates(context, support.x[indices].to(dtype))
    context[ContextKey.SMOOTH_POINTS] = augment_points(coordinates.smooth)
    context[ContextKey.TREE_POINTS] = augment_points(coordinates.tree)
    context |= _make_row_entries(support, context, decoder, indices)
    if (alpha := context.get(ContextKey.ALPHA)) is not None:
        context[ContextKey.COEFFICIENTS] = coordinates.additive @ alpha
        context[ContextKey.INTERCEPT] = Scales(*context[ContextKey.SCALES]).constant * alpha.sum(0)
    return context


def apply_readout(
    support: Support, context: Context, x: Tensor, readout: Readout, *, is_latent: bool = False
) -> Tensor:
    """Return the readout's outputs, or with `is_latent` those of `Readout.predict_latent`."""
    decoder = readout.make_decoder(support)
    if ContextKey.ROW_HASHES not in context:
        context = prepare_context(support, context, decoder, x.dtype)
    predictor = _BatchPredictor(support, context, readout, decoder, is_latent)
    if ContextKey.ALPHA in context:
        batch_size = _choose_batch_size(len(support.y), *predictor.widths)
        return torch.cat([predictor.predict_exactly(batch) for batch in x.split(batch_size)])
    # Each block prepares the partitions again, which a block as large as the support amortizes.
    block_size = max(len(support.y), MAX_BLOCK_ELEMENTS // max(predictor.widths))
    return torch.cat([predictor.predict_by_partition(block) for block in x.split(block_size)])


class _BatchPredictor:
    def __init__(
        self,
        support: Support,
        context: Context,
        readout: Readout,
        decoder: Decoder,
        is_latent: bool,
    ) -> None:
        self.support = support
        self.context = context
        self.decoder = decoder
        self.decode_sums: ReadoutFunction = readout.predict_latent if is_latent else readout
        self.bandwidths = readout.compute_bandwidths(context)
        hidden_width = 1 if is_latent else readout.hidden_layer.in_features
        # The elements for each query, while its features are computed and in the readout.
        self.widths = len(get_features(context).kind), max(1, support.n_classes) * hidden_width

    def predict_exactly(self, x: Tensor) -> Tensor:
        context = self.context
        queries = Queries.from_coordinates(_compute_coordinates(context, x), hash_rows(x), context)
        sums = compute_kernel_sums(queries, context, self.bandwidths)
        return self.decode_sums(sums, context, self.decoder)

    def predict_by_partition(self, x: Tensor) -> Tensor:
        """Only the kernel sums are computed for each partition, which may have few queries."""
        context = self.context
        max_workers = None if len(x) > MAX_SERIAL_QUERIES else 1
        batches = x.split(_choose_batch_size(self.widths[0]))
        encoded = parallel_map(self._encode_queries, batches, max_workers=max_workers)
        queries = Queries(*_concatenate_fields([each for each, _ in encoded]))
        router = Router(*(context[name] for name in Router._fields))
        partition_indices = router.route_points(torch.cat([points for _, points in encoded]))
        del encoded
        # float32 suffices for the support rows, whose rounding does not depend on the query batch.
        float32_context = _cast_context(context, torch.float32)

        def sum_partition(job: tuple[int, Tensor]) -> list[KernelSums]:
            partition_index, query_indices = job
            local = _prepare_partition(
                self.support, context, float32_context, self.decoder, partition_index, x.dtype
            )
            batch_size = _choose_batch_size(len(local[ContextKey.ROW_HASHES]))
            return [
                compute_kernel_sums(
                    Queries(*(field[indices] for field in queries)), local, self.bandwidths
                )
                for indices in query_indices.split(batch_size)
            ]

        order = partition_indices.argsort(stable=True)
        query_groups = order.split(partition_indices.bincount().tolist())
        jobs = [(index, group) for index, group in enumerate(query_groups) if len(group)]
        results = parallel_map(sum_partition, jobs, max_workers=max_workers)
        fields = _concatenate_fields([sums for result in results for sums in result])
        batch_size = _choose_batch_size(self.widths[1])
        outputs = parallel_map(
            lambda batch: self.decode_sums(KernelSums(*batch), context, self.decoder),
            list(zip(*(field.split(batch_size) for field in fields), strict=True)),
            max_workers=max_workers,
        )
        return torch.cat(outputs)[order.argsort()]

    def _encode_queries(self, x: Tensor) -> tuple[Queries, Tensor]:
        """Return the queries, and the points (query, direction) by which they are routed."""
        context = self.context
        coordinates = _compute_coordinates(context, x)
        scales = Scales(*context[ContextKey.SCALES])
        points = coordinates.project_embedding(scales, context[ContextKey.ROUTING_DIRECTIONS])
        return Queries.from_coordinates(coordinates, hash_rows(x), context), points


def _choose_batch_size(*elements_per_query: int) -> int:
    return max(MIN_BATCH_SIZE, min(MAX_BATCH_SIZE, ELEMENTS_PER_BATCH // max(elements_per_query)))


def _concatenate_fields(batches: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(field) for field in zip(*batches, strict=True)]


def _prepare_partition(
    support: Support,
    context: Context,
    float32_context: Context,
    decoder: Decoder,
    partition_index: int,
    dtype: torch.dtype,
) -> Context:
    """Return a prepared context of one partition's rows, followed by the landmarks."""
    indices = context[ContextKey.PARTITION_INDICES][partition_index].long()
    entries = _make_row_entries(support, context, decoder, indices)
    # A landmark that is also in the partition must count only once in the local averages.
    is_in_partition = torch.isin(context[ContextKey.LANDMARK_INDICES], indices)[:, None]
    landmark_entries = {
        ContextKey.ROW_STATISTICS: context[ContextKey.ROW_STATISTICS] * ~is_in_partition,
        ContextKey.ROW_HASHES: context[ContextKey.ROW_HASHES],
    }
    for key, landmark_entry in landmark_entries.items():
        entries[key] = torch.cat([entries[key], landmark_entry])

    smooth, tree, _ = _compute_coordinates(float32_context, support.x[indices].float())
    for key, points in [(ContextKey.SMOOTH_POINTS, smooth), (ContextKey.TREE_POINTS, tree)]:
        entries[key] = torch.cat([augment_points(points.to(context[key].dtype)), context[key]], 1)
    entries[ContextKey.ALPHA] = context[ContextKey.PARTITION_ALPHAS][partition_index].to(dtype)
    return context | entries


def _make_row_entries(
    support: Support, context: Context, decoder: Decoder, indices: Tensor | slice
) -> Context:
    """Return the hashes of these rows, and the weighted statistics that the readout averages."""
    weight = context[ContextKey.ROW_WEIGHT][indices, None]
    rows = support.select_rows(indices)
    statistics = [
        torch.ones_like(weight),
        context[ContextKey.LOO_VARIANCE][indices, None],
        context[ContextKey.LOO_LOSS][indices, None],
        decoder.encode_targets(rows.targets.to(weight.dtype), context),
        context[ContextKey.LOO_RESIDUAL][indices],
    ]
    return {
        ContextKey.ROW_STATISTICS: torch.cat(statistics, 1) * weight,
        ContextKey.ROW_HASHES: hash_rows(rows.x),
    }


def _compute_coordinates(context: Context, x: Tensor) -> Coordinates:
    return get_kernel(context).compute_coordinates(get_features(context).compute_values(x))


def _cast_context(context: Context, dtype: torch.dtype) -> Context:
    """Return a copy with floating-point entries in `dtype`, except those of `_PER_ROW_KEYS`."""
    return {
        key: tensor.to(dtype) if tensor.is_floating_point() and key not in _PER_ROW_KEYS else tensor
        for key, tensor in context.items()
    }
