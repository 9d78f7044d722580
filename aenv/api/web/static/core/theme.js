// Light or dark: the system's choice, until the user makes another.

const STORED = "aenv.theme";
const root = document.documentElement;
const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

export function applyTheme() {
  root.dataset.theme = localStorage.getItem(STORED) ?? "";
}

export function switchTheme() {
  const next = (root.dataset.theme || systemTheme()) === "dark" ? "light" : "dark";
  if (next === systemTheme()) localStorage.removeItem(STORED);
  else localStorage.setItem(STORED, next);
  applyTheme();
}
