// A page that `probe report --follow` keeps fresh reloads itself. It may ask for nothing, so it can't tell what is new.
const RELOAD_AFTER_MS = 10_000;

function keepFresh({ written_s, drawn_s, expires_s }) {
  const [note, button] = ["refresh", "pause"].map((id) => document.getElementById(id));
  const page = choicesOf(0);
  const time = (seconds) => new Date(1000 * seconds).toLocaleString();
  const age = `The verdict is from ${time(written_s)}${drawn_s ? `, and the charts from ${time(drawn_s)}` : ""}.`;
  const hasExpired = Date.now() / 1000 > expires_s;
  note.textContent = `${age} ${hasExpired ? "This page is no longer kept fresh." : "This page reloads while you leave it alone."}`;
  note.hidden = false;
  if (hasExpired) return;

  let timer = null;
  function startTimer() {
    clearTimeout(timer);
    if (!page.text("paused")) timer = setTimeout(() => location.reload(), RELOAD_AFTER_MS);
  }
  for (const type of ["pointerdown", "pointermove", "keydown", "wheel"])
    addEventListener(type, startTimer, { passive: true });
  button.hidden = false;
  button.addEventListener("click", () => page.set({ paused: page.text("paused") ? "" : "yes" }));
  page.watch(["paused"], () => {
    button.ariaPressed = `${Boolean(page.text("paused"))}`;
    startTimer();
  });
}
