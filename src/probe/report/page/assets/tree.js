// The searchable tree of modules and parameters.
const MAX_ITEMS = 1000;

function treeOf(curves) {
  const nodes = new Map([["", { name: "", children: [], numbers: [], depth: -1, isOpen: true }]]);
  function nodeOf(name) {
    if (!nodes.has(name)) {
      const cut = name.lastIndexOf(".");
      const parent = nodeOf(name.slice(0, Math.max(cut, 0)));
      const node = { name, label: name.slice(cut + 1), parent, depth: parent.depth + 1, children: [], numbers: [] };
      nodes.set(name, node);
      parent.children.push(node);
    }
    return nodes.get(name);
  }
  curves.keys.forEach(([name], number) => nodeOf(name || "?").numbers.push(number));
  // Layers that are numbered go in that order, and all else in the order of the calls.
  for (const { children } of nodes.values()) {
    if (children.every(({ label }) => /^\d+$/.test(label))) children.sort((one, other) => one.label - other.label);
  }
  return nodes;
}

// The text, with its matches marked. It may break after each dot, so that none is cut off.
function withMatches(text, terms) {
  const isMatch = Array(text.length).fill(false);
  const lower = text.toLowerCase();
  for (const term of terms) {
    for (let at = lower.indexOf(term); at >= 0; at = lower.indexOf(term, at + 1))
      isMatch.fill(true, at, at + term.length);
  }
  const parts = [];
  for (let start = 0, end = 1; end <= text.length; end++) {
    if (end < text.length && isMatch[end] === isMatch[start] && text[end - 1] !== ".") continue;
    parts.push(isMatch[start] ? element("mark", {}, text.slice(start, end)) : text.slice(start, end));
    if (text[end - 1] === ".") parts.push(element("wbr"));
    start = end;
  }
  return parts;
}

// Of the chosen rank and step: whether a node's own values are not finite, or only its gradients.
function damageOf(world, node) {
  const { modules: curves, chosen } = world;
  const line = curves.ranks.indexOf(chosen.number("rank"));
  const at = indexIn(curves.steps, chosen.number("step"));
  const broken = node.numbers.filter((number) => {
    const values = lineOf(curves, number, line < 0 ? HIGH : line);
    return chosen.number("step") === null ? values.includes(Infinity) : values[at] === Infinity;
  });
  const metrics = broken.map((number) => curves.keys[number][1]);
  // What the update has made of a gradient is no sign of where the trouble is.
  if (metrics.some((metric) => !/^gradient|after the update/.test(metric))) return "values";
  return metrics.length ? "gradients" : null;
}

function describeMarks(world) {
  const { modules: curves, chosen } = world;
  const [rank, step] = ["rank", "step"].map(chosen.number);
  const ranks = curves.ranks.includes(rank) ? `rank ${rank}` : "any rank";
  const steps = step === null ? "any step" : spanOf("step", curves.steps[indexIn(curves.steps, step)] ?? [step, step]);
  return `On ${ranks} at ${steps}, ✕ marks NaN or +Inf in an output or a weight, and ∇ only in a gradient or its update.`;
}

function moduleTree(section, world, data) {
  const [search, list] = ["input", ".tree"].map((own) => section.querySelector(own));
  const { chosen } = world;
  const nodes = treeOf(world.modules);
  const types = new Map(Object.entries(world.types));
  const origin = world.marks[0]?.origin;
  const originLabel = world.marks[0]?.kind === "overflow" ? "origin" : "finding";
  const showCurves = curvesIn(section.querySelector(".curves"), world, world.modules, data.curve_queries);
  const current = () => (chosen.text("module") && nodes.get(chosen.text("module"))) || nodes.get("").children[0];
  let visible = [];

  function item(node, terms) {
    const type = types.get(node.name) ?? "";
    const canFold = node.children.length > 0 && !terms.length;
    const fold = element("span", { className: "fold", ariaHidden: "true" }, canFold ? (node.isOpen ? "▾" : "▸") : "");
    const made = element("li", { role: "treeitem", ariaSelected: `${node === current()}`, tabIndex: -1 });
    made.append(...(terms.length ? withMatches(node.name, terms) : [fold, node.label]));
    if (type !== node.label) made.append(" ", element("span", { className: "quiet" }, ...withMatches(type, terms)));
    const damage = damageOf(world, node);
    if (damage === "values") made.append(element("span", { className: "bad", title: "NaN or +Inf" }, "✕"));
    if (damage === "gradients")
      made.append(element("span", { className: "gradient", title: "NaN or +Inf in a gradient" }, "∇"));
    if (node.name === origin) made.append(element("span", { className: "origin" }, originLabel));
    if (canFold) made.ariaExpanded = `${Boolean(node.isOpen)}`;
    made.ariaLevel = terms.length ? 1 : node.depth + 1;
    made.style.setProperty("--depth", made.ariaLevel - 1);
    made.addEventListener("click", ({ target }) => {
      node.isOpen = target === fold ? !node.isOpen : true;
      go(node).focus();
    });
    return made;
  }

  // Returns the item that takes the focus.
  function render() {
    const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = ({ name }) => terms.every((term) => `${name} ${types.get(name) ?? ""}`.toLowerCase().includes(term));
    const below = (node, all) =>
      node.children.flatMap((child) => [child, ...(all || child.isOpen ? below(child, all) : [])]);
    const found = below(nodes.get(""), terms.length > 0).filter(fits);
    const start = Math.max(0, found.indexOf(current()) - MAX_ITEMS + 1);
    visible = found.slice(start, start + MAX_ITEMS);
    list.classList.toggle("found", terms.length > 0);
    list.replaceChildren(...visible.map((node) => item(node, terms)));
    const note = found.length ? `${found.length - visible.length} more: search for them` : "Nothing has that name";
    if (!found.length || found.length > MAX_ITEMS)
      list.append(element("li", { role: "none", className: "quiet" }, note));
    section.querySelector(".marks").textContent = describeMarks(world);
    const focused = list.children[Math.max(0, visible.indexOf(current()))];
    focused.tabIndex = 0;
    return focused;
  }

  // Scrolls the list, and never the page.
  function reveal(shown) {
    const top = shown.offsetTop;
    const isHidden = top < list.scrollTop || top + shown.offsetHeight > list.scrollTop + list.clientHeight;
    if (isHidden) list.scrollTop = top - list.clientHeight / 2;
    return shown;
  }

  function go(node) {
    chosen.set({ module: node.name });
    return reveal(render());
  }

  list.addEventListener("keydown", (event) => {
    const at = [...list.children].indexOf(event.target);
    const node = visible[at];
    const fold = (isOpen) => Object.assign(node, { isOpen });
    const next =
      node &&
      {
        ArrowDown: () => visible[at + 1],
        ArrowUp: () => visible[at - 1],
        ArrowRight: () => (node.isOpen ? node.children[0] : fold(true)),
        ArrowLeft: () => (node.isOpen && node.children.length ? fold(false) : node.parent),
        Home: () => visible[0],
        End: () => visible.at(-1),
        Enter: () => fold(!node.isOpen),
      }[event.key];
    if (!next) return;
    event.preventDefault();
    const target = next();
    go(target?.name ? target : node).focus();
  });
  // The focus stays in the box, so that typing can go on.
  search.addEventListener("keydown", (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
    if (move === undefined || !visible.length || event.isComposing) return;
    event.preventDefault();
    const at = visible.indexOf(current());
    go(visible[at < 0 ? 0 : within(at + move, visible)]);
  });
  search.addEventListener("input", () => reveal(render()));
  for (let node = nodes.get(origin ?? "") ?? current(); node; node = node.parent) node.isOpen = true;
  current().isOpen = true;
  chosen.watch(["module"], () => {
    const node = current();
    for (let outer = node.parent; outer; outer = outer.parent) outer.isOpen = true;
    section.querySelector(".chosen").textContent =
      node.name + (node.numbers.length ? "" : " has no records of its own");
    showCurves(node.numbers);
  });
  chosen.watch(["module", "rank", "step"], () => reveal(render()));
}
