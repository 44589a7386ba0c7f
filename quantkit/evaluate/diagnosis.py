"""What a verdict's figures point to: a ruined model, or data that the float model cannot use."""

from quantkit.core.events import warn
from quantkit.evaluate.fidelity import COLLAPSED_DB
from quantkit.evaluate.gates import NEXT_TO_NOTHING
from quantkit.report.verdict import Check, Measure, Verdict
from quantkit.report.wording import agreement_text

# A detector is ruined if it keeps less than this share of at least this many detections.
_FEWEST_DETECTIONS, _LEAST_DETECTION_SHARE = 3, 0.2
# Above this agreement, a lost slice is not one that the task needs.
_HARMLESS_PERCENT = 60
# Below this agreement, on at least this many answers, a model does some other job than float does.
_RUINOUS_PERCENT = 20
_FEWEST_ANSWERS = 5
# In nats. Perplexity is then about half again as high as float's.
_RUINOUS_KL = 0.4
# Two different sentences in one voice lie about 9 dB apart.
_RUINOUS_MEL_DB = 6.0


def signs_of_ruin(check: Check) -> list[str]:
    """What makes a model useless whatever the gates say. A collapsed slice only warns."""
    signs, found = [], check.agreement
    does_its_job = found is not None and (found.percent or 0) > _HARMLESS_PERCENT
    is_sound = found is not None and found.kind is Measure.AUDIO
    for output in check.outputs:
        name, part = output.name, output.worst_slice
        if output.new_non_finite:
            signs.append(f"the output {name!r} has non-finite values that the float model's has not")
        elif is_sound:
            continue  # a waveform that sounds the same may have any SQNR
        elif output.sqnr_db is not None and output.sqnr_db < COLLAPSED_DB:
            signs.append(f"the output {name!r} is mostly noise ({output.sqnr_db:.1f} dB)")
        elif part and part.collapsed and not does_its_job:
            warn(
                f"COLLAPSED SLICE: index {part.index} along axis {part.axis} of the output {name!r} has "
                f"{part.sqnr_db:.1f} dB, though the whole has {output.sqnr_db:.1f}. "
                "If it matters, `quantkit compare --layers` shows what to exclude."
            )
    if found and found.perplexity and not (found.kl or 0) <= _RUINOUS_KL:
        signs.append(f"its next tokens are far from float's (KL {found.kl:.2f}, with {found.percent:.0f}% the same)")
    if found and (found.mel_distance_db or 0) > _RUINOUS_MEL_DB:
        signs.append(f"it does not sound like float ({agreement_text(found)})")
    expected, kept = (found.float_detections or 0, found.quantized_detections or 0) if found else (0, 0)
    if expected >= _FEWEST_DETECTIONS and kept < _LEAST_DETECTION_SHARE * expected:
        signs.append(f"the detector finds {kept} objects where the float model finds {expected}")
    elif found and found.percent is not None and found.percent < _RUINOUS_PERCENT and not signs:
        answers = expected if found.kind is Measure.DETECTION else found.count or check.samples
        if answers >= (_FEWEST_DETECTIONS if found.kind is Measure.DETECTION else _FEWEST_ANSWERS):
            signs.append(f"its answers are not float's ({agreement_text(found)})")
    return signs


def fault_of_the_data(verdict: Verdict) -> str | None:
    """Advice for where the float model itself fails, which no way of quantizing can mend."""
    check = verdict.check
    if any(output.float_non_finite for output in check.outputs):
        return "The float model puts out NaN or infinity on these samples. Mend them, or their preprocessing"
    advice = "Check the preprocessing (--html shows the samples as the model saw them)"
    if check.agreement and check.agreement.percent is None:
        return f"The float model finds nothing in these samples. {advice}"
    score = next(iter(verdict.accuracy.float.values()), None) if verdict.accuracy else None
    if score and score.percent < NEXT_TO_NOTHING:
        return f"The float model itself scores only {score.percent:.1f}. {advice}, the labels and --task"
    return None
