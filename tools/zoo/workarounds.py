"""For each model that cannot be exported as it is, what to do instead."""

WORKAROUNDS = {
    "PaliGemma": "Pass `token_type_ids`. Without them, `torch.export` alone already differs from eager PyTorch",
}
