// The queues, the panel beside the picture, and the pointer and keys.
const TITLES = { class: "Class", grade: "Grade", box: "Edges", missing: "Missing", surplus: "Nothing or duplicate" };
const EDGES = ["left edge", "top edge", "right edge", "bottom edge", "whole box"];
// A card takes no verdict until it has been on the screen for this long, nor while attempts follow each other closely.
const MILLISECONDS_TO_SEE = 350;
const MILLISECONDS_BETWEEN = 150;
const kinds = Object.keys(data.queues);
const history = [];
let kind = kinds.find((name) => data.queues[name].length) ?? kinds[0];
let places = Object.fromEntries(kinds.map((name) => [name, 0]));
let [selected, drag, message, chosenEdge, shownAt, triedAt, isWhole, isPlain] = [null, null, "", 4, Infinity, 0, false, false];
const currentCard = () => data.queues[kind][places[kind]];

const tabs = kinds.map((name) => Object.assign(byId("queues").appendChild(document.createElement("button")), { onclick: () => go(name, places[name]) }));

function wording(card) {
  const { before, flags } = itemOf(card);
  const words = data.grades;
  return {
    class: () => `Labelled ${before.label}, but looks like ${card.new.label}.${flags.includes("tracked") ? " A class holds for the whole track." : ""}`,
    grade: () => `Labelled ${words[before.grade]}, but looks ${words[card.new.grade]}.`,
    box: () => `The blue box seems to fit this ${before.label} better.`,
    missing: () => `This ${card.new.label || "object"} seems to have no box. ${card.reason} Accept to add it.`,
    surplus: () => `${card.reason} Accept to delete it.`,
  }[card.kind]();
}

function fillSelect(id, options, value, isDisabled) {
  const select = byId(id);
  // A list that is open must not be rebuilt.
  if (!same(select.shown, options)) select.replaceChildren(...options.map(([own, text]) => new Option(text, own)));
  Object.assign(select, { shown: options, value: String(value), disabled: isDisabled });
}

function showCard(card) {
  const state = stateOf(selected);
  const { frame, before, flags } = selected;
  byId("position").textContent = `${TITLES[kind]}: ${places[kind] + 1} of ${data.queues[kind].length}`;
  byId("where").textContent = frame.path + (itemOf(card).id === undefined ? "" : `, box ${itemOf(card).id}`);
  byId("doubts").replaceChildren(...cardsOn(itemOf(card)).map(doubtLine));
  for (const [id, verdict] of [["accept", "accepted"], ["reject", "rejected"]]) byId(id).setAttribute("aria-pressed", verdictOn(card) === verdict);
  byId("selection").textContent = `Edit ${selected.id === undefined ? "the new box" : `box ${selected.id}`}`;
  const classes = [...new Set([...data.classes[frame.classes], before.label, state.label])];
  fillSelect("label", classes.map((name) => [name, name]), state.label, false);
  const words = data.grades.map((word, grade) => [grade, word]);
  fillSelect("grade", words[before.grade] ? words : [["", "no grade"], ...words], words[state.grade] ? state.grade : "", !frame.hasGrades);
  byId("remove").setAttribute("aria-pressed", state.deleted && !(selected.address.added && !decisionOn(selected, "added")));
  Object.assign(byId("edge"), { textContent: `Keys move the ${EDGES[chosenEdge]} (E)`, disabled: flags.includes("derived") });
  for (const [id, isOn] of [["whole", isWhole], ["plain", isPlain]]) byId(id).setAttribute("aria-pressed", isOn);
  for (const id of ["shapes", "tint"]) byId(id).style.visibility = isPlain ? "hidden" : "";
  drawBoxes(card, selected, chosenEdge, drag?.box);
}

function doubtLine(card) {
  const line = setAttributes(document.createElement("li"), { "aria-current": card === currentCard() });
  const add = (tag, text) => Object.assign(line.appendChild(document.createElement(tag)), { textContent: text });
  add("span", wording(card));
  add("small", `Doubt ${card.doubt.toFixed(2)}, ${verdictOn(card) || "not decided"}`);
  if (card !== currentCard()) add("button", `Decide this (${kinds.indexOf(card.kind) + 1})`).onclick = () => go(card.kind, data.queues[card.kind].indexOf(card), true);
  return line;
}

function show() {
  const card = currentCard();
  kinds.forEach((name, at) => {
    const queue = data.queues[name];
    tabs[at].textContent = `${at + 1} ${TITLES[name]}: ${queue.filter(verdictOn).length} of ${queue.length} decided`;
    tabs[at].setAttribute("aria-pressed", name === kind);
  });
  byId("status").textContent = message || (read("unsaved") ? "Not saved to a file yet." : "");
  if (card) showCard(card);
}

// After a `detour` to another doubt on the same box, a verdict leads back to the queue that it came from.
function go(name, place, detour = false) {
  go.back = detour ? (go.back ?? [kind, { ...places }]) : null;
  [kind, places[name]] = [name, Math.max(0, Math.min(data.queues[name].length - 1, place))];
  const card = currentCard();
  byId("card").hidden = !card;
  byId("empty").hidden = Boolean(card);
  write("place", { kind, places });
  try {
    sessionStorage.setItem(prefix, JSON.stringify({ kind, places }));
  } catch {}
  [message, drag, isWhole, shownAt] = ["", null, false, Infinity];
  if (card) {
    selected = itemOf(card);
    showPictures(card);
    lookAt(toPixels(selected.frame, stateOf(selected).box));
    requestAnimationFrame(() => card === currentCard() && (shownAt = performance.now()));
  }
  show();
}

function choose(name) {
  const other = currentCard() && name !== kind && cardsOn(itemOf(currentCard())).find((card) => card.kind === name && !verdictOn(card));
  if (other) go(name, data.queues[name].indexOf(other), true);
  else go(name, places[name]);
}

function change([key, decision]) {
  history.push({ key, before: decisions.get(key) ?? null, after: decision, kind, place: places[kind] });
  record(key, decision);
  message = "";
  show();
}

function wasSeen() {
  const now = performance.now();
  const isSeen = now - shownAt >= MILLISECONDS_TO_SEE && now - triedAt >= MILLISECONDS_BETWEEN;
  triedAt = now;
  if (!isSeen) byId("status").textContent = "That came too soon after the last one, and did not count.";
  return isSeen;
}

function decide(accepted) {
  const card = currentCard();
  if (!wasSeen()) return;
  const { address } = itemOf(card);
  // Accepting keeps what the person has made of the box.
  if (!accepted || !["edited", "deleted"].includes(verdictOn(card))) change([keyOf(address, FIELDS[kind]), { ...address, new: card.new, accepted }]);
  const [name, earlier] = go.back ?? [kind, { ...places, [kind]: places[kind] + 1 }];
  places = earlier;
  go(name, places[name]);
}

function undo() {
  const last = history.pop();
  if (!last) return;
  // Another tab may have decided again since.
  if (same(read(last.key), last.after)) record(last.key, last.before);
  go(last.kind, last.place);
}

function moved(box, edge, across, down) {
  const result = box.map((value, at) => value + (edge === at || edge === 4 ? (at % 2 ? down : across) : 0));
  if (edge < 2) result[edge] = Math.min(result[edge], box[edge + 2] - 1);
  else if (edge < 4) result[edge] = Math.max(result[edge], box[edge - 2] + 1);
  return result;
}

const selectedBox = () => toPixels(selected.frame, stateOf(selected).box);
const centreOf = (box) => ({ x: (box[0] + box[2]) / 2, y: (box[1] + box[3]) / 2 });
const setBox = (box) => same(box, selectedBox()) || change(edited(selected, "box", toStored(selected.frame, box)));

function nudge(across, down) {
  const step = Math.max(1, Math.round(2 * screenPixel()));
  if (!selected.flags.includes("derived")) setBox(moved(selectedBox(), chosenEdge, step * across, step * down));
}

function selectNext() {
  const items = itemsIn(selected.frame).filter((item) => !item.flags.includes("ignored"));
  selected = items[(items.map(nameOf).indexOf(nameOf(selected)) + 1) % items.length];
  if (!isWhole) lookAt(selectedBox());
}

function drawNew() {
  const { frame } = selected;
  const [, , width, height] = frame.overview.window;
  const { x, y } = centreOf(viewport.map((edge, at) => Math.max(0, Math.min(edge, at % 2 ? height : width))));
  const half = Math.min(viewport[2] - viewport[0], viewport[3] - viewport[1], width, height) / 6;
  const taken = new Set(itemsIn(frame).map(nameOf));
  let [item, shift] = [null, 0];
  do item = proposed(frame, toStored(frame, [x - half + shift, y - half, x + half + shift++, y + half]), stateOf(selected).label, null);
  while (taken.has(nameOf(item)));
  selected = item;
  change(edited(item, "deleted", false));
}

const onCard = {
  accept: () => decide(true),
  reject: () => decide(false),
  previous: () => go(kind, places[kind] - 1),
  next: () => go(kind, places[kind] + 1),
  remove: () => wasSeen() && change(edited(selected, "deleted", byId("remove").getAttribute("aria-pressed") !== "true")),
  edge: () => (chosenEdge = (chosenEdge + 1) % EDGES.length),
  neighbour: selectNext,
  draw: drawNew,
  zoomIn: () => zoom(1.5, centreOf(selectedBox())),
  zoomOut: () => zoom(1 / 1.5, centreOf(selectedBox())),
  whole: () => ((isWhole = !isWhole) ? look(selected.frame.overview.window) : lookAt(selectedBox())),
  plain: () => (isPlain = !isPlain),
};
const anywhere = { undo, save: saveFile, load: () => byId("file").click() };

function act(name) {
  (anywhere[name] ?? (currentCard() && onCard[name]))?.();
  if (!["accept", "reject", "remove"].includes(name)) show();
}

for (const name of Object.keys({ ...onCard, ...anywhere })) {
  // The second click of a double click would decide on a card that nobody has seen.
  byId(name).onclick = (event) => (event.detail > 1 && ["accept", "reject", "remove", "draw"].includes(name)) || act(name);
}
byId("label").onchange = ({ target }) => change(edited(selected, "label", target.value));
byId("grade").onchange = ({ target }) => change(edited(selected, "grade", target.value === "" ? undefined : Number(target.value)));
for (const id of ["label", "grade"]) byId(id).onclick = ({ target }) => (target.isByPointer = true);
for (const id of ["label", "grade"]) byId(id).addEventListener("change", ({ target }) => target.isByPointer && target.blur());
byId("file").onchange = async ({ target }) => {
  message = loadFile(await target.files[0].text());
  target.value = "";
  show();
};

svg.onpointerdown = (event) => {
  drag = { edge: event.target.edge, item: event.target.item, from: pointOf(event), start: event };
  svg.setPointerCapture(event.pointerId);
};
svg.onpointermove = (event) => {
  if (!drag || !(drag.hasMoved ||= Math.hypot(event.x - drag.start.x, event.y - drag.start.y) > 2)) return;
  const [across, down] = [pointOf(event).x - drag.from.x, pointOf(event).y - drag.from.y];
  if (drag.edge === undefined) look(moved(viewport, 4, -across, -down));
  else drawBoxes(currentCard(), selected, chosenEdge, (drag.box = moved(selectedBox(), drag.edge, across, down)));
};
svg.onpointerup = svg.onpointercancel = ({ type }) => {
  const { box, item, hasMoved } = (type === "pointerup" && drag) || {};
  drag = null;
  if (box) setBox(box);
  else if (item && !hasMoved && !item.flags.includes("ignored")) selected = item;
  show();
};
svg.onwheel = (event) => {
  event.preventDefault();
  zoom(event.deltaY < 0 ? 1.2 : 1 / 1.2, pointOf(event));
  drawBoxes(currentCard(), selected, chosenEdge);
};

const KEYS = { a: "accept", r: "reject", arrowleft: "previous", arrowright: "next", d: "remove", delete: "remove", e: "edge", n: "neighbour", b: "draw", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", f: "whole", h: "plain", u: "undo", s: "save", l: "load" };
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target instanceof HTMLSelectElement) return key === "escape" && event.target.blur();
  // A key that is held down would decide on cards that nobody has seen, and so would Enter on a button.
  if (event.repeat && !ARROWS[key] && key !== "tab") return event.preventDefault();
  if (event.shiftKey && ARROWS[key] && currentCard()) nudge(...ARROWS[key]);
  else if (key === "c" || key === "g") Object.assign(byId(key === "c" ? "label" : "grade"), { isByPointer: false }).focus();
  else if (kinds[key - 1]) choose(kinds[key - 1]);
  else if (KEYS[key]) act(KEYS[key]);
  else return;
  event.preventDefault();
});
addEventListener("storage", ({ key }) => {
  if (key === `${prefix}place`) return;
  if (key?.startsWith(`${prefix}[`)) {
    const own = key.slice(prefix.length);
    if (read(own)) decisions.set(own, read(own));
    else decisions.delete(own);
  } else if (key === null) decisions = storedDecisions();
  // A loaded file brings thousands of these events at once.
  cancelAnimationFrame(show.request);
  show.request = requestAnimationFrame(show);
});
// What the browser has stored outlasts the tab, so only the rest is worth a question.
addEventListener("beforeunload", (event) => unstored.size && read("unsaved") && event.preventDefault());

document.title = byId("title").textContent = data.title;
byId("extent").textContent = data.extent;
byId("summary").textContent = data.summary;
// A tab comes back to its own place, and a new one starts where the last was.
let resumed = read("place");
try {
  resumed = JSON.parse(sessionStorage.getItem(prefix)) ?? resumed;
} catch {}
places = { ...places, ...resumed?.places };
go(resumed?.kind ?? kind, places[resumed?.kind ?? kind]);
