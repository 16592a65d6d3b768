// The weight version that each process has held over time, and how far the copies lagged.
function describeVersion(line, at) {
  const version = line.version[at] === null ? "no known version" : `version ${line.version[at]}`;
  const lag = line.is_trainer || line.lag[at] === null ? "" : `, ${line.lag[at]} behind`;
  const step = line.trainer_step[at] === null ? "" : ` at the trainer's step ${line.trainer_step[at]}`;
  return `${literal(line.name)}<br>${version}${lag}${step}${line.is_flawed[at] ? ", with stale or wrong tensors" : ""}`;
}

function versionChart(lines, column) {
  const flawed = { x: [], y: [], text: [] };
  const traces = lines.flatMap((line, index) => {
    if (column === "lag" && line.is_trainer) return [];
    const x = Array.from(line.seconds);
    const text = x.map((_, at) => describeVersion(line, at));
    for (const at of x.keys()) {
      if (!line.is_flawed[at]) continue;
      flawed.x.push(x[at]);
      flawed.y.push(line[column][at] ?? 0);
      flawed.text.push(text[at]);
    }
    const color = line.is_trainer ? colour("ink") : LINE_COLOURS[index % LINE_COLOURS.length];
    const look = {
      line: { shape: "hv", color, width: line.is_trainer ? 2 : 1.25 },
      marker: { symbol: index, size: 5 },
    };
    return [{ x, y: line[column], text, name: literal(line.name), mode: "lines+markers", hoverinfo: "text", ...look }];
  });
  const cross = { mode: "markers", marker: { symbol: "x", size: 11, color: TROUBLE }, hoverinfo: "text" };
  const highest = Math.max(...traces.flatMap(({ y }) => y));
  return {
    traces: [...traces, { ...flawed, ...cross, name: "stale or wrong tensors" }],
    xaxis: { title: { text: "seconds since the first version" } },
    yaxis: { rangemode: "tozero", tickformat: "d", dtick: highest < 8 ? 1 : undefined },
    legend: { font: { size: 10 } },
    showlegend: true,
  };
}

function weightCharts(section, lines) {
  for (const chart of section.querySelectorAll("[data-column]")) {
    readPoints(chart, chart.previousElementSibling.textContent);
    draw(chart, () => versionChart(lines, chart.dataset.column));
  }
}
