"""Seeded text that is hard on tokenizers."""

import random

_FRAGMENTS = [
    *("Hello", "world", "HTTPServer", "camelCase", "we'll", "I'M", "don't", "naïve", "Straße", "ÉCOLE", "e\u0301"),
    *("Привет", "Ελλάδα", "你好世界", "こんにちは", "안녕", "مرحبا", "नमस्ते", "ภาษา", "🦙", "👩\u200d👧", "²", "٣٤"),
    *("1", "2024", "12345.60", "3,000", ".", "...", "?!", "/", "://", "(x)", "$", "+=", "_", "`", "<", "|>", "“", "—"),
    *(" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000"),
]


def awkward_texts(count: int, seed: int = 0) -> list[str]:
    rng = random.Random(seed)
    return ["".join(rng.choices(_FRAGMENTS, k=rng.randint(1, 24))) for _ in range(count)]
