"""Binding dense MLPs and experts, under the names that most families take from Llama."""

from collections.abc import Sequence
from dataclasses import replace

from mlx_run.archs.layers.experts import Experts, ExpertsBeside
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load.assembly import Norms, Projection, linear, projection
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.settings import Config, SwigluConfig
from mlx_run.archs.ops.plain import SWIGLU
from mlx_run.archs.ops.specs import Activation, Norm, Routing
from mlx_run.quant.files.matrices import Matrix, side_by_side, stack

EXPERT_SCALES = Name("router.per_expert_scale", "ffn_down_exps.scale|ffn_gate_inp.per_expert_scale")


def swiglu_parts(
    binder: Binder, hidden: int, width: int, bias: bool = False, gguf_ending: str = ""
) -> list[Projection]:
    """Gate, up and down."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [
        projection(binder, Name(f"{part}_proj", f"ffn_{part}{gguf_ending}"), *shape, bias)
        for part, shape in shapes.items()
    ]


def swiglu(binder: Binder, parts: Sequence[Projection]) -> Mlp:
    return Mlp(linear(binder, *parts[:-1]), SWIGLU, linear(binder, parts[-1]))


def dense_swiglu(binder: Binder, config: SwigluConfig, bias: bool = False) -> Mlp:
    return swiglu(binder, swiglu_parts(binder.within("mlp"), config.hidden_size, config.intermediate_size, bias))


def expert_parts(
    binder: Binder,
    count: int,
    hidden: int,
    width: int,
    single: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    stacked: str = "switch_mlp",
) -> list[Matrix]:
    """Stacks of gate, up and down, whether stored stacked, one expert at a time, or with gate and up joined."""
    joined_name = Name("input_linear|experts.gate_up_proj", "ffn_gate_up_exps|mlp.experts.gate_up_proj")
    joined = binder.find(joined_name, (count, 2 * width, hidden)) if binder.stored(joined_name) else None
    stacks = []
    for index, part in enumerate(("gate", "up", "down")):
        shape, aliases = ((hidden, width), "|output_linear") if part == "down" else ((width, hidden), "")
        name = Name(f"{stacked}.{part}_proj|experts.{part}_proj{aliases}", f"ffn_{part}_exps|mlp.experts.{part}_proj")
        apart = Name("experts.{0}." + single[index], f"ffn_{part}.{{0}}|mlp.experts.{{0}}.{part}_proj")
        if joined and part != "down":
            found = joined.take(range(index * width, (index + 1) * width))
        elif binder.stored(apart.numbered(0)) or not (binder.checkpoint.is_gguf or joined or binder.stored(name)):
            found = stack([binder.find(apart.numbered(expert), shape) for expert in range(count)])
        else:
            found = binder.find(name, (count, *shape))
        stacks.append(binder.keep(name, found))
    return stacks


def experts(
    binder: Binder,
    router: str,
    routing: Routing,
    stacks: Sequence[Matrix],
    shared: Sequence[Projection] = (),
    shared_gate: Name | None = None,
) -> Experts:
    planner, (count, _, hidden) = binder.planner, stacks[0].shape
    Config.require(routing.count <= count, "a token uses more experts than there are")
    rows = {Name(router, "ffn_gate_inp"): count} | ({shared_gate: 1} if shared_gate else {})
    routers = [binder.saved_as(binder.bind(name, (rows[name], hidden)), Layout(unquantised=True)) for name in rows]
    routing = replace(routing, gates_shared=shared_gate is not None)
    pairs = list(zip(stacks, (part.weight for part in shared), strict=False))
    if pairs and all(many.shape[1:] == one.shape and planner.form(many) == planner.form(one) for many, one in pairs):
        # As one more expert that every token picks, the shared one needs no launches of its own.
        stacks, routing, shared = [stack(pair) for pair in pairs], replace(routing, shared=count), ()
    gate_up, down = planner.fused(stacks[:2]), planner.fused(stacks[2:])
    apart = swiglu(binder, shared) if shared else None
    return Experts(planner.exact(side_by_side(routers)), routing, gate_up, down, apart)


def experts_beside(
    binder: Binder, norm: Norms, count: int, used: int, width: int, activation: Activation
) -> ExpertsBeside:
    hidden, vector = norm.size, binder.planner.vector
    Config.require(0 not in (count, used, width), "the experts have no size")
    scale = binder.bind(Name("router.scale", "ffn_gate_inp.scale"), (hidden,), "")
    routing = Routing("softmax", used, expert_scales=vector([binder.bind(EXPERT_SCALES, (count,), "")]))
    stacks = expert_parts(binder, count, hidden, width, stacked="experts.switch_glu")
    return ExpertsBeside(
        Norm(vector([scale.computed(lambda weight: weight * hidden**-0.5)]), None, norm.eps),
        norm(binder, Name("pre_feedforward_layernorm_2", "pre_ffw_norm_2")),
        replace(experts(binder, "router.proj", routing, stacks), activation=activation),
        *(norm(binder, Name(f"post_feedforward_layernorm_{n}", f"post_ffw_norm_{n}")) for n in (1, 2)),
    )
