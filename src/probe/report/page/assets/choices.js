// What the reader has chosen. It is kept in the address, so that a reload or a link shows the same view.
let choices = new URLSearchParams(location.hash.slice(1));
const watchers = [];
// Browsers refuse an address that changes many times a second, as under a key that is held down.
const ADDRESS_PAUSE_MS = 350;
let addressTimer = null;

function writeAddress() {
  const hash = `#${choices}`;
  if (addressTimer !== null || hash === location.hash) return;
  addressTimer = setTimeout(() => {
    addressTimer = null;
    writeAddress();
  }, ADDRESS_PAUSE_MS);
  // A sandboxed preview has no address of its own.
  if (location.protocol !== "about:") history.replaceState(history.state, "", hash);
}

function takeChoices(next) {
  const before = choices;
  choices = next;
  for (const { names, show } of watchers) {
    if (names.some((name) => before.get(name) !== next.get(name))) show();
  }
}

function choose(changes) {
  const next = new URLSearchParams(choices);
  for (const [name, value] of Object.entries(changes)) next.set(name, value);
  takeChoices(next);
  writeAddress();
}

// The choices of one world. Those of the second are named as in `step.1`.
function choicesOf(index, defaults = {}) {
  const key = (name) => (index ? `${name}.${index}` : name);
  const text = (name) => choices.get(key(name)) ?? `${defaults[name] ?? ""}`;
  return {
    text,
    number: (name) => (/^\d+$/.test(text(name)) ? Number(text(name)) : null),
    set: (changes) => choose(Object.fromEntries(Object.entries(changes).map(([name, value]) => [key(name), value]))),
    // Calls `show` now, and at each change.
    watch(names, show) {
      watchers.push({ names: names.map(key), show });
      show();
    },
  };
}

// A link leads to a section, and may choose what is shown there.
function setUpLinks() {
  const scroll = () => document.getElementById(choices.get("at"))?.scrollIntoView();
  for (const link of document.querySelectorAll('a[href^="#"]')) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      choose({ ...Object.fromEntries(new URLSearchParams(link.dataset.choice)), at: link.hash.slice(1) });
      scroll();
      const section = document.getElementById(choices.get("at"));
      section.tabIndex = -1;
      section.focus({ preventScroll: true });
    });
  }
  addEventListener("hashchange", () => {
    takeChoices(new URLSearchParams(location.hash.slice(1)));
    scroll();
  });
  // The sections get their height only now, which is too late for the browser's own scrolling.
  history.scrollRestoration = "manual";
  if (history.state?.top === undefined) scroll();
  else scrollTo(0, history.state.top);
  addEventListener("beforeunload", () => history.replaceState({ top: scrollY }, "", `#${choices}`));
}
