"""transformers, with the compressed-tensors package."""

from collections.abc import Iterator

from cuquant.checkpoints.convert.readers import table
from cuquant.checkpoints.convert.readers.contents import Contents, Objection, Verdict
from cuquant.checkpoints.model import naming

NAME = "transformers"
EXPERT_FORMATS = "symmetric int4, int8, mxfp4, or FP8 without tiles"


def judge(contents: Contents) -> Verdict:
    row = table.row(contents.model_type)
    is_partial = contents.excluded or len(set(contents.packed.values())) > 1
    outcomes = {format: row[format] for format in sorted(contents.formats)}
    if "mxfp8" in outcomes and contents.has_plain_experts and not contents.expert_schemes:
        outcomes["mxfp8"] = ""  # the sweep packs the experts too, and it is they that raise
    if is_partial:
        outcomes["part"] = row[table.PARTLY]
    objections = [
        *_about_experts(contents),
        *(Objection(f"the packed router {name}", True) for name in contents.packed_routers),
        *(
            Objection(f"{contents.model_type} that is packed in {how}", outcome == table.MISREADS)
            for how, outcome in outcomes.items()
            if outcome in (table.RAISES, table.MISREADS)
        ),
    ]
    if objections:
        return Verdict(max(objections, key=lambda objection: objection.is_silent))
    is_tested = (
        set(outcomes.values()) == {table.OPENS}
        and contents.model_class in (None, row[table.MODEL_CLASS])
        and not contents.included
    )
    return Verdict(tested_with=row[table.VERSION] if is_tested else None)


def _about_experts(contents: Contents) -> Iterator[Objection]:
    """It decodes and stacks experts as it loads them, with code that knows few schemes."""
    if contents.model_type in naming.LLAMA_4:  # whose experts stay linear layers
        return
    schemes = contents.expert_schemes
    if len(schemes) > 1:
        yield Objection("experts in several schemes, which it decodes as one", True)
    for scheme in schemes:
        if scheme.format == "nvfp4":
            reason = "nvfp4 experts, whose global scales it ignores"
            yield Objection(f"{reason} (it reads {EXPERT_FORMATS})", True)
        elif scheme.format == "mxfp8" or isinstance(scheme.block, tuple) or not scheme.symmetric:
            yield Objection(f"experts in any scheme but {EXPERT_FORMATS}", False)
    if contents.has_plain_experts and contents.formats not in ({"fp8_e4m3"}, {"mxfp8"}):
        yield Objection("plain experts beside layers in any format but FP8 or MXFP8", False)
