// The heat map of ranks by steps. Its chosen cell drives the views below it.
const FIRST_LAYERS = new Map([
  ["overflow", "non_finite"],
  ["divergence", "replicas"],
  ["headroom", "activation"],
  ["hang", "communication"],
  ["straggler", "waited_s"],
  ["spike", "loss"],
]);
// In the layer `detail`, from here on a step has every module.
const IN_DETAIL = 2;
const MARK_COLOUR = "#ff3dd8";

function layerValue(source, value, digits) {
  if (Number.isNaN(value)) return "not recorded";
  if (value === Infinity) return source.infinite;
  if (source.scale === "share") return `${figure(100 * value, digits ?? 4)}%`;
  return source.names[value] ?? figure(value, digits);
}

// Ticks are in the values' own units. With a share or a count, cells of 0 stay off the bar.
function colourBar(source, values) {
  const hasZero = source.scale === "share" || source.scale === "count";
  const isOnBar = (value) => Number.isFinite(value) && (source.scale === "linear" || value > 0);
  const scale = source.scale === "log" ? Math.log10 : (value) => value;
  const unscale = source.scale === "log" ? (value) => 10 ** value : (value) => value;
  const shown = Array.from(values).filter(isOnBar).map(scale);
  const [low, high] = [Math.min(...shown), Math.max(...shown)];
  const middle = source.scale === "count" ? Math.round((low + high) / 2) : (low + high) / 2;
  const tickvals = [...new Set([low, middle, high])];
  const digits = [3, 4, 5].find((own) => figure(unscale(low), own) !== figure(unscale(middle), own)) ?? 6;
  const ticktext = tickvals.map((tick) => literal(layerValue(source, unscale(tick), low === high ? 4 : digits)));
  const room = low === high ? Math.abs(low) / 2 || 1 : 0;
  let colorscale = "Cividis";
  if (hasZero)
    colorscale = source.names.length
      ? [
          [0, "#9ecae9"],
          [1, "#08519c"],
        ]
      : [
          [0, "#f0c24b"],
          [1, "#a83c00"],
        ];
  const look = { colorscale, zmin: low - room, zmax: high + room, colorbar: { thickness: 12, tickvals, ticktext } };
  return {
    look: shown.length ? look : { showscale: false },
    z: (value) => (isOnBar(value) ? scale(value) : null),
    isOnBar,
  };
}

function heatTicks(spans, limit, pinned) {
  const gap = Math.ceil(spans.length / limit);
  const isFree = (index) => index % gap === 0 && pinned.every((own) => Math.abs(own - index) >= gap);
  const tickvals = spans.map((_, index) => index).filter((index) => pinned.includes(index) || isFree(index));
  return { tickvals, ticktext: tickvals.map((index) => `${spans[index][0]}`), showgrid: false };
}

// Rows that follow each other share an outline. A rank that hangs may have no column for its step yet.
function markedBoxes(world) {
  return world.marks.flatMap(({ step, rows }) => {
    const column = step > world.steps.at(-1)[1] ? world.steps.length : indexIn(world.steps, step);
    const firsts = rows.filter((row) => !rows.includes(row - 1));
    const lasts = rows.filter((row) => !rows.includes(row + 1));
    return column < 0 ? [] : firsts.map((first, index) => ({ first, last: lasts[index], column }));
  });
}

// The columns that have a step in detail, if others have none.
function detailedColumns(world) {
  const { values } = world.layers.detail ?? { values: [] };
  const has = (column, isWanted) => world.rows.some((_, row) => isWanted(values[row * world.steps.length + column]));
  const columns = world.steps.map((_, column) => column);
  const isMixed = columns.some((column) => has(column, (value) => value < IN_DETAIL));
  return isMixed ? columns.filter((column) => has(column, (value) => value >= IN_DETAIL)) : [];
}

function heatMap(section, world, { sources }) {
  const [select, chart, legend, cell] = ["select", ".chart", ".legend", ".cell"].map((own) =>
    section.querySelector(own),
  );
  if (!chart) return;
  const { chosen, rows, steps } = world;
  const names = Object.keys(sources).filter((name) => name in world.layers);
  const boxes = markedBoxes(world);
  const detailed = detailedColumns(world);
  const valueAt = (name, row, column) => world.layers[name].values[row * steps.length + column];
  const cursor = () => [indexIn(rows, chosen.number("rank")), indexIn(steps, chosen.number("step"))];
  const place = (row, column) => `${spanOf("rank", rows[row])}, ${spanOf("step", steps[column])}`;

  function size(name, row, column) {
    const value = valueAt(name, row, column);
    const hasOwner = isShared([rows[row]]) && !Number.isNaN(value);
    return layerValue(sources[name], value) + (hasOwner ? ` on rank ${world.layers[name].ranks[row][column]}` : "");
  }

  function make() {
    const name = select.value;
    const bar = colourBar(sources[name], world.layers[name].values);
    const cells = (of) => rows.map((_, row) => steps.map((_, column) => of(valueAt(name, row, column), row, column)));
    const text = cells((_, row, column) => literal(`${place(row, column)}: ${size(name, row, column)}`));
    const gaps = { type: "heatmap", xgap: +(steps.length <= 64), ygap: +(rows.length <= 32) };
    const solid = (color, isShown) => {
      const z = cells((value) => (isShown(value) ? 1 : null));
      return {
        ...gaps,
        z,
        colorscale: [
          [0, color],
          [1, color],
        ],
        showscale: false,
        hoverinfo: "skip",
      };
    };
    const outline = ({ first, last, column }, line) => {
      const [across, down] = [Math.max(0.5, steps.length / 160), Math.max(0.5, rows.length / 70)];
      return { type: "rect", x0: column - across, x1: column + across, y0: first - down, y1: last + down, line };
    };
    const shapes = boxes.map((box) => outline(box, { color: MARK_COLOUR, width: 3 }));
    const [row, column] = cursor();
    if (row >= 0 && column >= 0) {
      shapes.push(outline({ first: row, last: row, column }, { color: colour("ink"), width: 2, dash: "dot" }));
    }
    for (const own of detailed) {
      const look = { type: "rect", yref: "paper", y0: 1.01, y1: 1.05, fillcolor: LINE_COLOURS[0], line: { width: 0 } };
      shapes.push({ ...look, name: "in detail", x0: own - 0.45, x1: own + 0.45 });
    }
    return {
      traces: [
        { ...gaps, z: cells(bar.z), text, hoverinfo: "text", ...bar.look },
        solid(TROUBLE, (value) => value === Infinity),
        solid(colour("grid"), (value) => Number.isFinite(value) && !bar.isOnBar(value)),
      ],
      shapes,
      xaxis: {
        title: { text: "step" },
        ...heatTicks(
          steps,
          14,
          boxes.slice(0, 1).map((box) => box.column),
        ),
      },
      yaxis: {
        title: { text: "rank" },
        autorange: "reversed",
        ...heatTicks(
          rows,
          16,
          boxes.slice(0, 1).map((box) => box.first),
        ),
      },
      uirevision: "kept",
    };
  }

  function showLayer() {
    const options = names.map((name) => [name, sources[name].title]);
    fill(select, options, chosen.text("layer"), FIRST_LAYERS.get(world.marks[0]?.kind), "gradient", "loss");
    const source = sources[select.value];
    const { values } = world.layers[select.value];
    const worst = source.worst === "largest" ? "the largest value" : "the value least like its peers'";
    legend.textContent = [
      boxes.length ? "A pink outline marks where a finding begins." : "",
      values.includes(Infinity) ? `Orange: ${source.infinite}.` : "",
      source.scale !== "linear" && values.includes(0) ? `Grey: ${layerValue(source, 0)}.` : "",
      values.includes(NaN) ? "Blank: not recorded." : "",
      detailed.length ? "A blue bar on top marks steps that were recorded in detail." : "",
      isShared([...rows, ...steps]) ? `Where ranks or steps share a cell, it shows ${worst}.` : "",
    ].join(" ");
    section.querySelector(".query")?.remove();
    if (source.query) section.append(queryBox(source.query));
  }

  function showCell() {
    const [row, column] = cursor();
    const isChosen = row >= 0 && column >= 0;
    output.textContent = isChosen
      ? `${place(row, column)}: ${size(select.value, row, column)}`
      : "Choose a cell, by mouse or with the arrow keys.";
    const others = isChosen ? names.filter((name) => !Number.isNaN(valueAt(name, row, column))) : [];
    const entry = (name) =>
      element("div", {}, element("dt", {}, sources[name].title), element("dd", {}, size(name, row, column)));
    cell.replaceChildren(...others.map(entry));
    draw(chart, make, (point) => moveTo(point.y, point.x));
  }

  // Of ranks that share a row, the one whose value is shown.
  function moveTo(anyRow, anyColumn) {
    const [row, column] = [within(anyRow, rows), within(anyColumn, steps)];
    const isRecorded = !Number.isNaN(valueAt(select.value, row, column));
    chosen.set({
      rank: isRecorded ? world.layers[select.value].ranks[row][column] : rows[row][0],
      step: steps[column][0],
    });
  }

  const output = onArrows(chart, "Heat map of ranks by steps", (down, across) => {
    const [row, column] = cursor();
    if (row < 0 || column < 0) moveTo(row, column < 0 ? (boxes[0]?.column ?? 0) : column);
    else moveTo(row + down, column + across);
  });
  chart.style.height = `${Math.min(480, 130 + 22 * rows.length)}px`;
  select.addEventListener("change", () => chosen.set({ layer: select.value }));
  chosen.watch(["layer"], showLayer);
  chosen.watch(["layer", "rank", "step"], showCell);
}

function meshes(section, { chosen }) {
  chosen.watch(["rank"], () => {
    for (const rank of section.querySelectorAll(".mesh > *")) {
      rank.classList.toggle("current", rank.textContent === chosen.text("rank"));
    }
  });
}
