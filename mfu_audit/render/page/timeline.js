// The timeline is drawn again at each zoom, as a heat map with a fixed number of cells,
// so its cost does not grow with the number of segments.
"use strict";

(() => {
  const COLUMNS = 480;
  const LEVELS = 20; // a rank's band is this many cells high, and a column shares them out among its causes
  const GAP = 3; // empty cells above and below a band
  const NS_PER_MS = 1e6;
  const NARROWEST_MS = 0.002;

  const data = embedded("timeline-data");
  const element = document.getElementById("timeline-chart");
  const select = document.getElementById("timeline-step");
  const causeCount = data.colours.length;
  const colorscale = data.colours.flatMap((colour, cause) => [
    [cause / causeCount, colour],
    [(cause + 1) / causeCount, colour],
  ]);
  let view = [0, 0];
  let marked = null;

  const strips = () => data.steps[select.value];
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const stepMs = () => Math.max(...strips().map((strip) => sum(strip.dur_ns))) / NS_PER_MS;
  const msText = (ms) => ms.toFixed(ms >= 0.995 || !ms ? 1 : 2);
  const durationText = (ns) => (ns < NS_PER_MS ? `${(ns / 1000).toFixed(1)} µs` : `${(ns / NS_PER_MS).toFixed(2)} ms`);

  // For each column of the view: the ns of each cause, and the segment that fills most of it.
  function columnsOf(strip) {
    const fromNs = view[0] * NS_PER_MS;
    const widthNs = ((view[1] - view[0]) * NS_PER_MS) / COLUMNS;
    const columns = Array.from({ length: COLUMNS }, () => ({ ns: Array(causeCount).fill(0), mostNs: 0 }));
    let endNs = 0;
    strip.dur_ns.forEach((durNs, segment) => {
      const startNs = endNs;
      endNs += durNs;
      const last = Math.min(COLUMNS - 1, Math.floor((endNs - fromNs) / widthNs));
      for (let at = Math.max(0, Math.floor((startNs - fromNs) / widthNs)); at <= last; at++) {
        const ns = Math.min(endNs, fromNs + (at + 1) * widthNs) - Math.max(startNs, fromNs + at * widthNs);
        const column = columns[at];
        column.ns[data.labels[strip.label[segment]][0]] += ns;
        if (ns > column.mostNs) Object.assign(column, { mostNs: ns, segment, startNs });
      }
    });
    return columns;
  }

  function hoverText(strip, { segment, startNs }) {
    const time = `${durationText(strip.dur_ns[segment])} from ${(startNs / NS_PER_MS).toFixed(3)} ms`;
    return `${data.labels[strip.label[segment]][1]}<br>rank ${data.ranks[strip.row]}, ${time}`;
  }

  function heatMap() {
    const band = LEVELS + 2 * GAP;
    const cells = () => Array.from({ length: band * data.ranks.length }, () => Array(COLUMNS).fill(null));
    const [z, hovertext] = [cells(), cells()];
    const totalsNs = Array(causeCount).fill(0);
    for (const strip of strips()) {
      const bottom = strip.row * band + GAP + LEVELS - 1;
      columnsOf(strip).forEach((column, at) => {
        if (!column.mostNs) return;
        const [text, allNs] = [hoverText(strip, column), sum(column.ns)];
        let [level, belowNs] = [0, 0];
        column.ns.forEach((ns, cause) => {
          totalsNs[cause] += ns;
          belowNs += ns;
          for (; level < Math.round((LEVELS * belowNs) / allNs); level++) {
            z[bottom - level][at] = cause;
            hovertext[bottom - level][at] = text;
          }
        });
      });
    }
    const dx = (view[1] - view[0]) / COLUMNS;
    const grid = { x0: view[0] + dx / 2, dx, y0: -0.5 + 0.5 / band, dy: 1 / band };
    const colours = { colorscale, zmin: -0.5, zmax: causeCount - 0.5, showscale: false };
    const trace = { type: "heatmap", z, hovertext, hoverinfo: "text", hoverongaps: false, ...grid, ...colours };
    return { trace, totalsNs };
  }

  function outline({ ms: [x0, x1], row }) {
    return { type: "rect", x0, x1, y0: row - 0.47, y1: row + 0.47, line: { color: "black", width: 2.5 } };
  }

  function show(fromMs, toMs) {
    const wholeMs = stepMs();
    const widthMs = Math.min(wholeMs, Math.max(toMs - fromMs, NARROWEST_MS));
    const startMs = Math.max(0, Math.min(fromMs, wholeMs - widthMs));
    view = [startMs, startMs + widthMs];
    const { trace, totalsNs } = heatMap();
    for (const total of document.querySelectorAll("#timeline [data-cause]")) {
      total.textContent = msText(totalsNs[total.dataset.cause] / NS_PER_MS / strips().length);
    }
    const layout = structuredClone(data.layout);
    layout.xaxis.range = [...view];
    layout.shapes = marked && marked.step === Number(select.value) ? [outline(marked)] : [];
    Plotly.react(element, [trace], layout, { ...PLOT_CONFIG, displayModeBar: false, doubleClick: false });
  }

  const moves = {
    in: (from, to, width) => show(from + width / 3, to - width / 3),
    out: (from, to, width) => show(from - width, to + width),
    earlier: (from, to, width) => show(from - width / 2, to - width / 2),
    later: (from, to, width) => show(from + width / 2, to + width / 2),
    whole: () => show(0, Infinity),
  };
  for (const button of document.querySelectorAll("[data-move]")) {
    button.addEventListener("click", () => moves[button.dataset.move](...view, view[1] - view[0]));
  }
  for (const link of document.querySelectorAll("a[data-place]")) {
    link.addEventListener("click", () => {
      marked = JSON.parse(link.dataset.place);
      select.value = marked.step;
      const [fromMs, toMs] = marked.ms;
      show(fromMs - (toMs - fromMs), toMs + (toMs - fromMs));
    });
  }
  select.value = data.first_shown;
  select.addEventListener("change", moves.whole);
  moves.whole();
  element.on("plotly_doubleclick", moves.whole);
  element.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) show(...element.layout.xaxis.range);
  });
})();
