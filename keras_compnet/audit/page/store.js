// Keeps the decisions in the browser. Each has a key of its own, so two tabs never write over each other's.

// A page that uses the storage before Chromium has finished opening it may get an empty one, which drops all that is written.
// So the page first waits for an answer from the browser. Any question will do, and this one shows no prompt.
await navigator.permissions?.query({ name: "persistent-storage" }).catch(() => {});

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const prefix = `${data.key} `;
// This holds what the browser will not store, since it may deny storage to a local file or run out of room.
const unstored = new Map();

function read(key) {
  if (unstored.has(key)) return unstored.get(key);
  try {
    return JSON.parse(localStorage.getItem(prefix + key));
  } catch {
    return null;
  }
}

function write(key, value) {
  try {
    if (value === null) localStorage.removeItem(prefix + key);
    else localStorage.setItem(prefix + key, JSON.stringify(value));
    unstored.delete(key);
  } catch {
    unstored.set(key, value);
  }
}

// It tells one person's later decisions, which replace their earlier ones, from another person's.
let reviewer = crypto.getRandomValues(new Uint32Array(2)).join("-");
try {
  reviewer = localStorage.getItem("reviewer") ?? reviewer;
  localStorage.setItem("reviewer", reviewer);
} catch {}

const fieldOf = (decision) => (decision.added ? "added" : Object.keys(decision.new)[0]);
const keyOf = (address, field) => JSON.stringify([address.file, address.frame, address.place, address.added ?? address.box, field]);
const same = (first, second) => JSON.stringify(first) === JSON.stringify(second);

function storedDecisions() {
  let keys = [];
  try {
    keys = Object.keys(localStorage).filter((key) => key.startsWith(prefix)).map((key) => key.slice(prefix.length));
  } catch {}
  const entries = [...new Set([...keys, ...unstored.keys()])].filter((key) => key.startsWith("[")).sort().map((key) => [key, read(key)]);
  return new Map(entries.filter(([, decision]) => decision));
}

let decisions = storedDecisions();

function record(key, decision) {
  write(key, decision);
  write("unsaved", true);
  if (decision) decisions.set(key, decision);
  else decisions.delete(key);
}

function saveFile() {
  const content = { reviewer, page: data.key, saved: new Date().toISOString(), includes: read("includes") ?? {}, decisions: [...storedDecisions().values()] };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 1)], { type: "application/json" }));
  link.download = "decisions.json";
  link.click();
  write("unsaved", null);
}

function isDecision(one) {
  const isBox = (edges) => Array.isArray(edges) && edges.length === 4 && edges.every(Number.isFinite);
  const hasBoxes = one?.added ? isBox(one.added) && isBox(one.new?.box) : isBox(one?.box) && isBox(one.new?.box ?? one.box);
  return hasBoxes && typeof one.file === "string" && Object.keys(one.new ?? {}).length > 0;
}

// Returns a sentence on what was done. A decision that differs from one made here is not taken.
function loadFile(text) {
  let content;
  try {
    content = JSON.parse(text);
  } catch {}
  if (!Array.isArray(content?.decisions) || !content.decisions.every(isDecision)) return "That is not a file of decisions.";
  if (content.page && content.page !== data.key) return "Those decisions are on other labels, or on another version of them. Pass that file to --apply.";
  const theirs = content.decisions.filter((one) => typeof one.accepted === "boolean");
  let differing = 0;
  for (const one of theirs) {
    const key = keyOf(one, fieldOf(one));
    const own = decisions.get(key);
    if (!own) record(key, one);
    else if (!same([own.new, own.accepted], [one.new, one.accepted])) differing += 1;
  }
  if (differing) return `Loaded ${theirs.length - differing} decisions. ${differing} differ from yours, which stay.`;
  // The next file that is saved here then counts in the place of the loaded one.
  const includes = read("includes") ?? {};
  for (const [who, when] of Object.entries({ ...content.includes, [content.reviewer]: content.saved })) {
    if (when > (includes[who] ?? "")) includes[who] = when;
  }
  write("includes", includes);
  return `Loaded ${theirs.length} decisions.`;
}
