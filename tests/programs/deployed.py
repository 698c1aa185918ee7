"""Indexing as deployed models do it, in plain PyTorch."""

import torch

from tests.helpers import T


def case_pillars_to_bev_canvas():
    """PointPillars: write each pillar's features into a channels-first bird's-eye canvas."""
    batch, channels, height, width = 2, 64, 248, 216

    def program(features, coords):
        planes = []
        for sample in range(batch):
            mine = coords[:, 0] == sample
            here = coords[mine]
            canvas = features.new_zeros(channels, height * width)
            canvas[:, here[:, 1] * width + here[:, 2]] = features[mine].t()
            planes.append(canvas)
        return torch.stack(planes).view(batch, channels, height, width)

    def run(n):
        cell = torch.randperm(batch * height * width)[:n]
        coords = torch.stack([cell // (height * width), cell // width % height, cell % width], 1)
        return torch.randn(n, channels), coords

    return program, [run(500), run(3), run(12_000)]


def case_voxel_mean_by_index_add():
    """Dynamic voxelization: many points fall in the same voxel. Repeated, to catch a race between threads."""

    def program(points, voxel):
        total = points.new_zeros(2000, 64).index_add(0, voxel, points)
        count = points.new_zeros(2000).index_add(0, voxel, torch.ones_like(points[:, 0]))
        return total / count.clamp(min=1)[:, None]

    small, large = [(torch.randn(n, 64), torch.randint(0, 2000, (n,))) for n in (300, 100_000)]
    return program, [small] + [large] * 12


def case_voxel_max_by_index_reduce():
    def program(points, voxel):
        return points.new_zeros(2000, 32).index_reduce(0, voxel, points, "amax", include_self=False)

    return program, [(torch.randn(n, 32), torch.randint(0, 2000, (n,))) for n in (300, 50_000)]


def case_static_kv_write_at_position():
    def program(cache, new, position):
        return cache.index_copy(2, position, new)

    def run(n, start):
        return torch.randn(1, 8, 4096, 128), torch.randn(1, 8, n, 128), torch.arange(start, start + n)

    return program, [run(5, 0), run(64, 5), run(1, 69)]


def case_detections_filtered_by_masks():
    """Includes a frame with no detections."""

    def program(boxes, scores, threshold):
        best, label = scores.max(-1)
        keep = best > threshold
        boxes, best, label = boxes[keep], best[keep], label[keep]
        boxes[:, 0::2] = boxes[:, 0::2].clamp(0, 640)
        boxes[:, 1::2] = boxes[:, 1::2].clamp(0, 480)
        label[(boxes[:, 2:] - boxes[:, :2]).prod(1) < 16] = -1
        return boxes, best, label

    def run(n, threshold):
        return torch.rand(n, 4) * 800 - 50, torch.rand(n, 80), T(threshold)

    return program, [run(100, 0.99), run(50, 2.0), run(8400, 0.999)]


def case_detection_scores_by_masked_select():
    return (lambda scores: scores.masked_select(scores > 0.99)), [(torch.rand(n, 80),) for n in (100, 8400)]


def case_yolo_decode_in_place():
    def program(head, grid, anchors):
        y = head.sigmoid()
        y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * anchors
        y[..., 5:] *= y[..., 4:5]
        y[..., 4] = y[..., 5:].amax(-1)
        return y.flatten(1, 3)

    def run(b, h, w):
        return torch.randn(b, 3, h, w, 85), torch.rand(1, 1, h, w, 2) * 80, torch.rand(1, 3, 1, 1, 2) * 30

    return program, [run(2, 20, 12), run(1, 80, 80)]


def case_repetition_penalty_and_top_p():
    def program(logits, history, banned):
        seen = logits.gather(1, history)
        logits = logits.scatter(1, history, torch.where(seen < 0, seen * 1.25, seen / 1.25))
        counts = torch.zeros_like(logits).scatter_add(1, history, torch.ones_like(seen))
        logits = (logits - 0.125 * counts).index_fill(1, banned, float("-inf"))
        top, order = logits.topk(50)
        drop = top.softmax(-1).cumsum(-1) > 0.9
        drop[:, 1:] = drop[:, :-1].clone()
        drop[:, 0] = False
        return logits, torch.ones_like(logits, dtype=torch.bool).scatter(1, order, drop)

    def run(b, n, k):
        return torch.randn(b, 32_000), torch.randint(0, 32_000, (b, n)), torch.randperm(32_000)[:k]

    return program, [run(2, 7, 3), run(1, 1, 1), run(8, 512, 20)]


def case_image_tokens_by_masked_scatter():
    def program(text, is_image, patches):
        return text.masked_scatter(is_image[..., None].expand_as(text), patches)

    def run(n, k):
        is_image = torch.zeros(1, n, dtype=torch.bool)
        is_image[0, 3 : 3 + k] = True
        return torch.randn(1, n, 2048), is_image, torch.randn(k, 2048)

    return program, [run(12, 4), run(9, 0), run(1024, 576)]


def case_experts_routed_by_index_add():
    """One run leaves some experts without tokens."""
    weights = torch.randn(4, 256, 256) / 16

    def program(x, router):
        gate, choice = router.softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for expert in range(4):
            token, rank = torch.where(choice == expert)
            out.index_add_(0, token, (x[token] @ weights[expert]) * gate[token, rank, None])
        return out

    return program, [(torch.randn(n, 256), torch.randn(n, 4)) for n in (16, 1, 1024)]
