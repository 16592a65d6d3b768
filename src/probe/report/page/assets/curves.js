// One metric over time: the lines of a few ranks, inside the range of all.
const [LOW, HIGH, LOW_RANK, HIGH_RANK] = [-4, -3, -2, -1];
// An axis spans at least this share of its values. On less, float32 would show as a staircase.
const MIN_AXIS_SHARE = 1e-4;

function lineOf(curves, number, line) {
  const [numLines, length] = [curves.ranks.length + 4, curves.steps.length];
  const start = (number * numLines + ((line + numLines) % numLines)) * length;
  return curves.values.subarray(start, start + length);
}

const curveValue = (value) => (Number.isNaN(value) ? "not recorded" : figure(value));

function curveTitle([, metric, slot]) {
  return slot ? metric.replace(":", () => ` ${slot}:`) : metric;
}

function valueAxis(sizes) {
  const [low, high] = [Math.min(...sizes), Math.max(...sizes)];
  if (low > 0 && high > 100 * low) return { type: "log" };
  const least = MIN_AXIS_SHARE * Math.abs(high);
  return high - low < least ? { type: "linear", range: [low - least / 2, high + least / 2] } : { type: "linear" };
}

const hasBand = (world, curves, number) =>
  world.num_ranks > curves.ranks.length || isShared(curves.steps) || curves.is_repeated[number];

function curveChart(world, curves, number) {
  const [low, high, lowRank, highRank] = [LOW, HIGH, LOW_RANK, HIGH_RANK].map((line) => lineOf(curves, number, line));
  const x = curves.steps.map(([first]) => first);
  const hover = (values, rankAt) => ({
    hoverinfo: "text",
    text: curves.steps.map((ends, at) => `rank ${rankAt(at)}, ${spanOf("step", ends)}: ${curveValue(values[at])}`),
    customdata: x.map((_, at) => rankAt(at)),
  });
  const edge = { x, mode: "lines+markers", marker: { size: 3 }, line: { width: 0.5, color: colour("quiet") } };
  // A filled band would bridge the steps that were not recorded.
  const hasGaps = finite(low).includes(null);
  const band = { fill: hasGaps ? "none" : "tonexty", fillcolor: "rgba(128,128,128,0.2)", name: "lowest, highest" };
  const finiteHigh = finite(high).map((value, at) => value ?? finite([low[at]])[0]);
  const traces = hasBand(world, curves, number)
    ? [
        { ...edge, y: finite(low), ...hover(low, (at) => lowRank[at]), showlegend: false },
        { ...edge, y: finiteHigh, ...hover(high, (at) => highRank[at]), ...band },
      ]
    : [];
  const lines = curves.ranks.map((rank, line) => {
    const values = lineOf(curves, number, line);
    const color = world.marks[0]?.ranks.includes(rank) ? TROUBLE : LINE_COLOURS[line];
    const width = rank === world.chosen.number("rank") ? 3 : 1.25;
    const look = { line: { color, width }, marker: { symbol: line, size: x.length <= 40 ? 5 : 3 } };
    const mode = x.length <= 40 || hasGaps ? "lines+markers" : "lines";
    return {
      x,
      y: finite(values),
      mode,
      name: `rank ${rank}`,
      legendrank: rank,
      ...look,
      ...hover(values, () => rank),
    };
  });
  lines.reverse().sort((one, other) => one.line.width - other.line.width);
  traces.push(...lines.filter(({ y }) => y.some((value) => value !== null)));
  traces.push({
    x,
    y: Array.from(high, (value) => (value === Infinity ? 0.96 : null)),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 10, color: TROUBLE },
    name: "not finite",
    showlegend: high.includes(Infinity),
    ...hover(high, (at) => highRank[at]),
  });
  const shapes = world.marks.slice(0, 1).map(({ step }) => stepLine(step, { color: MARK_COLOUR, dash: "dash" }));
  const at = indexIn(curves.steps, world.chosen.number("step"));
  if (at >= 0) shapes.push({ ...stepLine(x[at], { color: colour("ink"), dash: "dot" }), name: "chosen" });
  return {
    traces,
    xaxis: stepAxis(x),
    yaxis: valueAxis(
      finite([...low, ...high, ...traces.slice(0, -1).flatMap(({ y }) => y)]).filter((value) => value !== null),
    ),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    legend: { font: { size: 10 }, traceorder: "normal" },
    showlegend: true,
    shapes,
    uirevision: "kept",
  };
}

// Of the chosen rank and step.
function describeCurve(world, curves, number) {
  const [rank, step] = ["rank", "step"].map(world.chosen.number);
  if (step === null) return "";
  const at = indexIn(curves.steps, step);
  const valueOf = (line) => lineOf(curves, number, line)[at];
  if (at < 0 || Number.isNaN(valueOf(HIGH))) return `step ${step}: not recorded`;
  const steps = spanOf("step", curves.steps[at]);
  const range = `from ${figure(valueOf(LOW))} on rank ${valueOf(LOW_RANK)} to ${figure(valueOf(HIGH))} on rank ${valueOf(HIGH_RANK)}`;
  if (rank === null) return `${steps}: ${range}`;
  const line = curves.ranks.indexOf(rank);
  if (line < 0) return `rank ${rank} has no line of its own. All at ${steps}: ${range}`;
  const own = `rank ${rank}, ${steps}: ${curveValue(valueOf(line))}`;
  return valueOf(LOW) === valueOf(HIGH) ? own : `${own}. All: ${range}`;
}

function whatIsMerged(curves, number) {
  const merged = [];
  if (curves.is_repeated[number]) merged.push("A step has several values, from microbatches or repeated calls.");
  if (isShared(curves.steps)) merged.push("A point covers several steps.");
  return merged.length ? `${merged.join(" ")} A rank's line shows the largest.` : "";
}

function curveFigure(world, curves, number, queries) {
  const [name, metric, slot] = curves.keys[number];
  const title = curveTitle(curves.keys[number]);
  const chart = element("div", { className: "chart short" });
  const note = element("p", { className: "quiet merged" }, whatIsMerged(curves, number));
  const made = element("figure", {}, element("h3", {}, title), note, chart);
  const ranks = [...curves.ranks].sort((one, other) => one - other);
  const output = onArrows(
    chart,
    name === metric ? `${title} by step` : `${title} of ${name}, by step`,
    (down, across) => {
      const [rank, step] = ["rank", "step"].map(world.chosen.number);
      const recorded = curves.steps.filter((_, at) => !Number.isNaN(lineOf(curves, number, HIGH)[at]));
      const onward =
        across < 0 ? recorded.findLast(([, last]) => last < step) : recorded.find(([first]) => first > step);
      const next = step === null ? recorded[0] : across && onward;
      const nextRank = down || rank === null ? ranks[within(ranks.indexOf(rank) + down, ranks)] : rank;
      world.chosen.set({ rank: nextRank, step: next ? next[0] : step });
    },
  );
  if (queries) {
    const quoted = (text) => `'${text.replaceAll("'", "''")}'`;
    made.append(queryBox(`${queries[metric]} AND name = ${quoted(name)} AND slot = ${quoted(slot)} GROUP BY ALL`));
  }
  made.update = () => {
    output.textContent = describeCurve(world, curves, number);
    draw(
      chart,
      () => curveChart(world, curves, number),
      (point) => world.chosen.set({ rank: point.customdata, step: point.x }),
    );
  };
  return made;
}

// Returns a function that takes which curves to show. They follow the chosen rank and step.
function curvesIn(container, world, curves, queries) {
  const update = () => [...container.children].forEach((child) => child.update());
  world.chosen.watch(["rank", "step"], update);
  return (numbers) => {
    erase(container);
    container.append(...numbers.map((number) => curveFigure(world, curves, number, queries)));
    update();
  };
}
