"""The graph API's own exception, and the form of its messages."""


class GraphNotSupportedError(RuntimeError):
    """The graph is well formed, but no kernel of ours runs it."""


def expected(what: object, got: object, where: object = None) -> str:
    return f"torch_ext.graph: {'' if where is None else f'{where}: '}expected {what}, got {got}"
