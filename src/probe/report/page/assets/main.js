// Unpacks the chart library and the data, and sets each section going.
function unpack(name) {
  const text = document.getElementById(`packed-${name}`).textContent;
  const bytes = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function loadLibrary() {
  document.head.append(element("script", { textContent: await unpack("library").text() }));
}

function withFloats(value, floats) {
  if (value === null || typeof value !== "object" || typeof value[0] === "number") return value;
  if (Array.isArray(value.$floats)) return new Float32Array(floats, 4 * value.$floats[0], value.$floats[1]);
  for (const key of Object.keys(value)) value[key] = withFloats(value[key], floats);
  return value;
}

function setUpTheme() {
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  const page = choicesOf(0);
  function show() {
    const isDark = page.text("theme") ? page.text("theme") === "dark" : system.matches;
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    button.ariaPressed = `${isDark}`;
    redrawAll();
  }
  button.addEventListener("click", () => page.set({ theme: button.ariaPressed === "true" ? "light" : "dark" }));
  system.addEventListener("change", show);
  page.watch(["theme"], show);
}

function setUpWorld(world, index, data) {
  const [first] = world.marks;
  world.chosen = choicesOf(index, { rank: first?.ranks[0], step: first?.step, module: first?.module });
  const sections = { heat: heatMap, modules: moduleTree, scalars, monitors, costs, layout: meshes };
  for (const [name, setUp] of Object.entries(sections)) {
    const section = document.getElementById(`${name}-${index}`);
    if (section) setUp(section, world, data);
  }
}

async function main() {
  setUpTheme();
  const [, packed, floats] = await Promise.all([loadLibrary(), unpack("data").json(), unpack("floats").arrayBuffer()]);
  const data = withFloats(packed, floats);
  if (data.refresh) keepFresh(data.refresh);
  findingCharts(data.findings);
  data.worlds?.forEach((world, index) => setUpWorld(world, index, data));
  if (data.versions) weightCharts(document.getElementById("weights"), data.versions);
  data.compared?.forEach((world, index) => comparisonCharts(document.getElementById(`depth-${index}`), world, index));
  setUpLinks();
  document.documentElement.dataset.ready = "true";
}

main();
