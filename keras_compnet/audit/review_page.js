"use strict";
const byId = (id) => document.getElementById(id);
const { title, summary, queues, key } = JSON.parse(byId("data").textContent);
const kinds = Object.keys(queues);
const places = Object.fromEntries(kinds.map((name) => [name, 0]));
const history = [];
let kind = kinds.find((name) => queues[name].length) ?? kinds[0];
let verdicts = {};
let unsaved = false;
// It tells one person's later decisions, which replace their earlier ones, from another person's.
let reviewer = crypto.getRandomValues(new Uint32Array(2)).join("-");
// A browser may deny storage to a local file. Then a reload asks first.
try {
  verdicts = JSON.parse(localStorage.getItem(key)) ?? {};
  reviewer = localStorage.getItem("reviewer") ?? reviewer;
  localStorage.setItem("reviewer", reviewer);
} catch {}

const tabs = kinds.map((name) => {
  const tab = byId("queues").appendChild(document.createElement("button"));
  tab.onclick = () => choose(name);
  return tab;
});

function show() {
  const queue = queues[kind];
  const card = queue[places[kind]];
  kinds.forEach((name, at) => {
    const done = queues[name].filter((_, place) => typeof verdicts[`${name} ${place}`] === "boolean").length;
    tabs[at].textContent = `${at + 1} ${name}: ${done} of ${queues[name].length} decided`;
    tabs[at].setAttribute("aria-pressed", name === kind);
  });
  byId("card").hidden = !card;
  byId("empty").hidden = Boolean(card);
  byId("status").textContent = unsaved ? "Not saved yet" : "";
  if (!card) return;
  const verdict = verdicts[`${kind} ${places[kind]}`];
  byId("picture").src = card.picture;
  for (const field of ["where", "labelled", "suggested"]) byId(field).textContent = card[field];
  byId("position").textContent = `${places[kind] + 1} of ${queue.length}, doubt ${card.doubt.toFixed(2)}`;
  byId("accept").setAttribute("aria-pressed", verdict === true);
  byId("reject").setAttribute("aria-pressed", verdict === false);
}

function choose(name) {
  kind = name;
  show();
}

function move(step) {
  places[kind] = Math.max(0, Math.min(queues[kind].length - 1, places[kind] + step));
  show();
}

function record(verdict) {
  const name = `${kind} ${places[kind]}`;
  // Null is saved too, since it takes back a decision that an earlier file may hold.
  verdicts[name] = verdict ?? null;
  unsaved = true;
  try {
    localStorage.setItem(key, JSON.stringify(verdicts));
  } catch {}
}

function decide(verdict) {
  if (!queues[kind].length) return;
  history.push([kind, places[kind], verdicts[`${kind} ${places[kind]}`]]);
  record(verdict);
  move(1);
}

function undo() {
  if (!history.length) return;
  const [name, place, verdict] = history.pop();
  kind = name;
  places[kind] = place;
  record(verdict);
  show();
}

function save() {
  const decisions = kinds
    .flatMap((name) => queues[name].map((card, place) => ({ ...card.decision, accepted: verdicts[`${name} ${place}`] })))
    .filter((one) => one.accepted !== undefined);
  const link = document.createElement("a");
  const content = { reviewer, saved: new Date().toISOString(), decisions };
  link.href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 1)], { type: "application/json" }));
  link.download = "decisions.json";
  link.click();
  unsaved = false;
  show();
}

const actions = { accept: () => decide(true), reject: () => decide(false), previous: () => move(-1), next: () => move(1), save };
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
const keys = { a: actions.accept, r: actions.reject, arrowleft: actions.previous, arrowright: actions.next, s: save, u: undo };
kinds.forEach((name, at) => (keys[at + 1] = () => choose(name)));
addEventListener("keydown", (event) => {
  const name = event.key.toLowerCase();
  // A key that is held down would decide on boxes that nobody has seen.
  if (event.ctrlKey || event.metaKey || event.altKey || (event.repeat && !name.startsWith("arrow"))) return;
  keys[name]?.();
});
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
document.title = byId("title").textContent = title;
byId("summary").textContent = summary;
show();
