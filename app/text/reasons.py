"""Quotes a library's or a template's complaint inside an error of ours."""


def one_line(reason: str) -> str:
    return "".join(filter(str.isprintable, " ".join(reason[:1000].split())))[:200].rstrip(".")
