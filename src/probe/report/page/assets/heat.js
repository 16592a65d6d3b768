// The heat map of ranks by steps.
const LAYERS = {
  non_finite: { title: "Share of tensors with NaN or +Inf", isCount: true },
  replicas: { title: "Version of the first replica to part (0 is the commonest)", isCount: true },
  loss: { title: "Loss" },
  gradient: { title: "Gradient norm", isLog: true },
  activation: { title: "Largest output of a module", isLog: true },
  duration: { title: "Seconds for the step", isLog: true },
  communication: { title: "Seconds in collectives", isLog: true, infinite: "never completed" },
};
const FIRST_LAYERS = {
  overflow: "non_finite",
  divergence: "replicas",
  headroom: "activation",
  hang: "communication",
  straggler: "communication",
};

function heatMap(section, world) {
  const [select, chart, output] = ["select", ".chart", "output"].map((each) => section.querySelector(each));
  if (!chart) return;
  const names = Object.keys(LAYERS).filter((name) => name in world.layers);
  const wanted = [FIRST_LAYERS[world.marks[0]?.kind], "gradient", "loss"].find((name) => names.includes(name));
  fill(select, names.map((name) => [name, LAYERS[name].title]), wanted);
  const layer = () => world.layers[select.value];
  const valueAt = (row, column) => layer().values[row * layer().steps.length + column];
  const infinite = () => LAYERS[select.value].infinite ?? "not finite";
  const indexIn = (spans, number) => spans.findIndex(([first, last]) => first <= number && number <= last);
  let cursor = null;

  function describe(row, column) {
    const value = valueAt(row, column);
    const place = `${spanOf("rank", world.rows[row])}, ${spanOf("step", layer().steps[column])}`;
    if (Number.isNaN(value)) return `${place}: not recorded`;
    const isShared = world.rows[row][0] !== world.rows[row][1];
    const size = value === Infinity ? infinite() : figure(value);
    return `${place}: ${size}${isShared ? ` on rank ${layer().ranks[row][column]}` : ""}`;
  }

  function marked() {
    return world.marks.flatMap((mark) => {
      const column = indexIn(layer().steps, mark.step);
      const rows = mark.ranks.map((rank) => indexIn(world.rows, rank)).filter((row) => row >= 0);
      // A rank that hangs has not finished that step, so its mark goes after the last one.
      return rows.map((row) => [row, column < 0 ? layer().steps.filter(([step]) => step < mark.step).length : column]);
    });
  }

  function ticks(spans, limit, pinned) {
    const gap = Math.ceil(spans.length / limit);
    const isFree = (index) => index % gap === 0 && pinned.every((each) => Math.abs(each - index) >= gap);
    const tickvals = spans.map((_, index) => index).filter((index) => pinned.includes(index) || isFree(index));
    return { tickvals, ticktext: tickvals.map((index) => `${spans[index][0]}`), showgrid: false };
  }

  function colours() {
    const { isCount, isLog } = LAYERS[select.value];
    if (!isCount) {
      const logs = finite(layer().values).filter((value) => value > 0).map(Math.log10);
      const [low, high] = [logs.reduce((a, b) => Math.min(a, b), 99), logs.reduce((a, b) => Math.max(a, b), -99)];
      const tickvals = [low, (low + high) / 2, high];
      const ticktext = tickvals.map((each) => `${Number((10 ** each).toPrecision(3))}`);
      const scale = isLog ? (value) => (value > 0 ? Math.log10(value) : low) : (value) => value;
      return { scale, colorscale: "Cividis", colorbar: { thickness: 12, ...(isLog && { tickvals, ticktext }) } };
    }
    // Any count above none gets a strong colour, however small its share.
    const zmax = layer().values.reduce((most, value) => (value > most ? value : most), 1);
    const colorscale = [[0, colour("grid")], [0.01, colour("grid")], [0.011, "#f0c24b"], [1, "#a83c00"]];
    const scale = (value) => (value > 0 ? Math.max(value, 0.012 * zmax) : 0);
    return { scale, colorscale, zmin: 0, zmax, colorbar: { thickness: 12 } };
  }

  function make() {
    const { scale, ...look } = colours();
    const cells = (of) => world.rows.map((_, row) => layer().steps.map((_, column) => of(row, column)));
    const z = cells((row, column) => (Number.isFinite(valueAt(row, column)) ? scale(valueAt(row, column)) : null));
    const text = cells(describe);
    const gaps = { xgap: +(layer().steps.length <= 64), ygap: +(world.rows.length <= 32) };
    const broken = cells((row, column) => (valueAt(row, column) === Infinity ? 1 : null));
    const solid = { colorscale: [[0, TROUBLE], [1, TROUBLE]], showscale: false, hoverinfo: "skip" };
    const marks = marked();
    const outline = ([row, column], dash) => {
      const [across, down] = [Math.max(0.5, layer().steps.length / 160), Math.max(0.5, world.rows.length / 70)];
      const line = { color: LAYERS[select.value].isCount ? colour("ink") : "#ff3dd8", width: 2.5, dash };
      return { type: "rect", x0: column - across, x1: column + across, y0: row - down, y1: row + down, line };
    };
    return {
      traces: [
        { type: "heatmap", z, text, hoverinfo: "text", ...gaps, ...look },
        { type: "heatmap", z: broken, ...gaps, ...solid },
      ],
      shapes: [...marks.map((each) => outline(each, "solid")), ...(cursor ? [outline(cursor, "dot")] : [])],
      xaxis: { title: { text: "step" }, ...ticks(layer().steps, 14, marks.slice(0, 1).map((each) => each[1])) },
      yaxis: {
        title: { text: "rank" },
        autorange: "reversed",
        ...ticks(world.rows, 16, marks.slice(0, 1).map((each) => each[0])),
      },
    };
  }

  function show() {
    const isShared = [...world.rows, ...layer().steps].some(([first, last]) => first !== last);
    section.querySelector(".legend").textContent = [
      world.marks.length ? "An outline marks where a finding begins." : "",
      layer().values.includes(Infinity) ? `Orange: ${infinite()}.` : "",
      isShared ? "Where ranks or steps share a cell, it shows the one least like its peers." : "",
    ].join(" ");
    output.textContent = cursor ? describe(...cursor) : "";
    draw(chart, make, () => {
      chart.removeAllListeners("plotly_click");
      chart.on("plotly_click", ({ points: [point] }) => moveTo(point.y, point.x));
    });
  }

  function moveTo(row, column) {
    const within = (index, spans) => Math.max(0, Math.min(index, spans.length - 1));
    cursor = [within(row, world.rows), within(column, layer().steps)];
    show();
  }

  chart.style.height = `${Math.min(480, 130 + 22 * world.rows.length)}px`;
  chart.addEventListener("keydown", (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    moveTo(...(cursor ? cursor.map((index, axis) => index + move[axis]) : (marked()[0] ?? [0, 0])));
  });
  select.addEventListener("change", () => {
    cursor = null;
    show();
  });
  show();
}
