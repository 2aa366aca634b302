"""KV pages, as the gateway and every backend count them."""


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)
