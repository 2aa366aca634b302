"""A released name for draft_service.without_kv."""

from draft_service.without_kv import DrafterWithoutKv

TokenKeeper = DrafterWithoutKv
