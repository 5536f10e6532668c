"""A rewritten graph's calls, as text for a snapshot."""


def calls_in(graph, name_of_step):
    def text_of(node):
        name = getattr(node.target, "__name__", node.target)
        if name not in ("fused_run", "stock_run"):
            return name
        steps = []
        for source, changes in node.args[1]:
            given = dict(changes)
            shown = [given.get(key) for key in ("input_activation", "gate", "activation")]
            steps.append([name_of_step(source), *filter(None, shown)])
        if name == "fused_run" and node.args[2]:
            steps[-1].insert(1, "residual")
        return "stock" * (name == "stock_run") + f"[{' > '.join(map('+'.join, steps))}]"

    return " ".join(text_of(node) for node in graph.nodes if node.op.startswith("call"))
