// One figure over time: the lines of a few ranks, inside the range of all.
function lineOf(curves, number, line) {
  const [numLines, length] = [curves.ranks.length + 4, curves.steps.length];
  const start = (number * numLines + ((line + numLines) % numLines)) * length;
  return curves.values.subarray(start, start + length);
}

const isBroken = (curves, number) => lineOf(curves, number, -3).includes(Infinity);

function curveChart(world, curves, number) {
  const [low, high, lowRank, highRank] = [-4, -3, -2, -1].map((line) => lineOf(curves, number, line));
  const x = curves.steps.map(([first]) => first);
  const hover = (values, rankAt) => ({
    hoverinfo: "text",
    text: curves.steps.map((ends, at) => `rank ${rankAt(at)}, ${spanOf("step", ends)}: ${figure(values[at])}`),
  });
  const hasOthers = world.rows.at(-1)[1] - world.rows[0][0] >= curves.ranks.length;
  const edge = { x, mode: "lines+markers", marker: { size: 3 }, line: { width: 0.5, color: colour("quiet") } };
  const band = { fill: "tonexty", fillcolor: "rgba(128,128,128,0.2)", name: "range of all ranks" };
  const finiteHigh = finite(high).map((value, at) => value ?? finite([low[at]])[0]);
  const traces = hasOthers || curves.steps.some(([first, last]) => first !== last)
    ? [
        { ...edge, y: finite(low), ...hover(low, (at) => lowRank[at]), showlegend: false },
        { ...edge, y: finiteHigh, ...hover(high, (at) => highRank[at]), ...band },
      ]
    : [];
  const isCulprit = (rank) => world.marks[0]?.ranks.includes(rank) && rank === curves.ranks[0];
  const lines = curves.ranks.map((rank, line) => {
    const values = lineOf(curves, number, line);
    const color = LINE_COLOURS[(line + !isCulprit(curves.ranks[0])) % LINE_COLOURS.length];
    const look = { line: { color, width: isCulprit(rank) ? 3 : 1.25 }, marker: { symbol: line, size: 5 } };
    const mode = x.length <= 40 ? "lines+markers" : "lines";
    return { x, y: finite(values), mode, name: `rank ${rank}`, legendrank: rank, ...look, ...hover(values, () => rank) };
  });
  traces.push(...lines.reverse().filter(({ y }) => y.some((value) => value !== null)));
  const sizes = finite([...low, ...high]).filter((value) => value !== null);
  const isLog = Math.min(...sizes) > 0 && Math.max(...sizes) > 100 * Math.min(...sizes);
  traces.push({
    x,
    y: Array.from(high, (value) => (value === Infinity ? 0.96 : null)),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 10, color: TROUBLE },
    name: "NaN or +Inf",
    showlegend: high.includes(Infinity),
    ...hover(high, (at) => highRank[at]),
  });
  const line = { color: colour("quiet"), width: 1, dash: "dash" };
  return {
    traces,
    xaxis: stepAxis(x),
    yaxis: { type: isLog ? "log" : "linear" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    legend: { font: { size: 10 }, traceorder: "normal" },
    showlegend: true,
    shapes: world.marks.slice(0, 1).map(({ step }) => ({ x0: step, x1: step, y0: 0, y1: 1, yref: "paper", type: "line", line })),
  };
}

function showCurves(container, world, curves, numbers) {
  erase(container);
  for (const number of numbers) {
    const [name, title] = curves.keys[number];
    const chart = element("div", { className: "chart short", role: "img", ariaLabel: `${title} of ${name}, by step` });
    container.append(element("h3", { textContent: title }), chart);
    draw(chart, () => curveChart(world, curves, number));
  }
}

// The longest of the names that the first finding has in its place.
function nameOfFinding(world, names) {
  const found = names.filter((name) => world.marks[0]?.where.includes(name));
  return found.sort((one, other) => other.length - one.length)[0];
}

function monitors(section, world) {
  const { keys } = world.monitors;
  const [metrics, names] = [".metric", ".name"].map((each) => section.querySelector(each));
  const byKind = { attention_collapse: "attention: entropy", stalled: "weight: update ratio" };
  const titles = [...new Set(keys.map(([, title]) => title))].sort();
  fill(metrics, titles.map((title) => [title, title]), byKind[world.marks[0]?.kind] ?? "loss: mean");
  const show = () => showCurves(section.querySelector(".curves"), world, world.monitors, [Number(names.value)]);

  function listNames() {
    const options = keys.flatMap(([name, title], number) => (title === metrics.value ? [[`${number}`, name]] : []));
    const wanted = names.selectedOptions[0]?.textContent ?? nameOfFinding(world, options.map(([, name]) => name));
    fill(names, options, options.find(([, name]) => name === wanted)?.[0]);
    show();
  }

  metrics.addEventListener("change", listNames);
  names.addEventListener("change", show);
  listNames();
}
