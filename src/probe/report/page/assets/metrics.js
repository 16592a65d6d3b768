// The sections that are only curves: monitors, logged values, and time and memory.
const MAX_SCALAR_CHARTS = 12;
const FIRST_METRICS = new Map([
  ["attention_collapse", "attention: entropy"],
  ["stalled", "weight: update ratio"],
]);

function monitors(section, world) {
  const { chosen, marks, monitors: curves } = world;
  const [metrics, names] = [".metric", ".name"].map((own) => section.querySelector(own));
  const show = curvesIn(section.querySelector(".curves"), world, curves);
  const asOptions = (texts) => texts.map((text) => [text, text]);
  const titles = [...new Set(curves.keys.map(([, metric]) => metric))].sort();
  metrics.addEventListener("change", () => chosen.set({ metric: metrics.value, of: names.value }));
  names.addEventListener("change", () => chosen.set({ metric: metrics.value, of: names.value }));
  chosen.watch(["metric", "of"], () => {
    fill(metrics, asOptions(titles), chosen.text("metric"), FIRST_METRICS.get(marks[0]?.kind), "loss: mean");
    const own = curves.keys.filter(([, metric]) => metric === metrics.value).map(([name]) => name);
    const ofFinding = own
      .filter((name) => marks[0]?.where.includes(name))
      .sort((one, other) => other.length - one.length);
    fill(names, asOptions(own), chosen.text("of"), ofFinding[0]);
    show([curves.keys.findIndex(([name, metric]) => name === names.value && metric === metrics.value)]);
  });
}

function scalars(section, world) {
  const { chosen, scalars: curves } = world;
  const [search, note] = ["input", ".left-out"].map((own) => section.querySelector(own));
  const show = curvesIn(section.querySelector(".curves"), world, curves);
  search.addEventListener("input", () => chosen.set({ logged: search.value }));
  chosen.watch(["logged"], () => {
    search.value = chosen.text("logged");
    const wanted = search.value.trim().toLowerCase();
    const numbers = curves.keys.flatMap(([name], number) => (name.toLowerCase().includes(wanted) ? [number] : []));
    show(numbers.slice(0, MAX_SCALAR_CHARTS));
    const numMore = numbers.length - MAX_SCALAR_CHARTS;
    note.textContent = numbers.length ? "" : "Nothing has that name.";
    if (numMore > 0) note.textContent = `${numMore} more: search for them.`;
  });
}

function costs(section, world, { sources }) {
  const order = Object.keys(sources);
  const place = (number) => order.indexOf(world.costs.keys[number][0]);
  const numbers = world.costs.keys.map((_, number) => number).sort((one, other) => place(one) - place(other));
  curvesIn(section.querySelector(".curves"), world, world.costs)(numbers);
}
