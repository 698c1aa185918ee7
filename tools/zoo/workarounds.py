"""For each model that cannot be exported as it is, what to do instead."""

WORKAROUNDS = {
    "SortAggregation": "Call `to_dense_batch`, then sort and slice its result",
    "coalesce": "`torch.unique(edge_index, dim=1, return_inverse=True)`, then `index_add` attributes by the inverse",
    "get_laplacian": "Pass `num_nodes=x.size(0)`",
    "PaliGemma": "Pass `token_type_ids`. Without them, `torch.export` alone already differs from eager PyTorch",
}
