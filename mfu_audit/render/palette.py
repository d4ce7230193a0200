"""One colour and one name for each cause, in every output. The colours are Okabe and Ito's colour-blind set."""

COLOURS = {
    "useful": "#009E73",
    "unrated_compute": "#999999",
    "compute_efficiency": "#56B4E9",
    "recomputation": "#0072B2",
    "exposed_communication": "#E69F00",
    "straggler_wait": "#D55E00",
    "pipeline_bubble": "#CC79A7",
    "host_overhead": "#F0E442",
}
TITLES = {cause: cause.replace("_", " ") for cause in COLOURS} | {"useful": "useful work"}
