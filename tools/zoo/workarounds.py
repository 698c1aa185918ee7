"""For each model that cannot be exported as it is, what to do instead."""

WORKAROUNDS = {
    "SortAggregation": "Call `to_dense_batch`, then sort and slice its result",
    "PaliGemma": "Pass `token_type_ids`. Without them, `torch.export` alone already differs from eager PyTorch",
}
