// Who is signed in. The key is kept only as long as a tab: a new tab asks the open ones for it.

import { forgetAll, redraw } from "../core/live.js";
import { get, useKey } from "./api.js";
import { forgetSandboxes } from "./sandboxes.js";

const STORED = "aenv.key";
const WAIT_FOR_TABS = 150;
const RETRY_AFTER = 3000;

const tabs = new BroadcastChannel("aenv.session");

export const session = { identity: null, isChecking: true, problem: "" };

export const mayWrite = () => !session.identity.readOnly;

export async function signIn(key) {
  if (!/^[!-~]+$/.test(key)) return forget("A key has only letters, digits and punctuation.");
  useKey(key, () => forget("The node does not accept this key. It may be revoked or expired."));
  Object.assign(session, { isChecking: true, problem: "" });
  redraw();
  try {
    session.identity = await get("/identity");
    sessionStorage.setItem(STORED, key);
  } catch (error) {
    session.problem ||= error.message;
    if (error.isTemporary) setTimeout(signInWithStoredKey, RETRY_AFTER);
  }
  session.isChecking = false;
  redraw();
}

function signInWithStoredKey() {
  const key = sessionStorage.getItem(STORED);
  if (key && !session.identity) signIn(key);
  return Boolean(key);
}

export function signOut() {
  tabs.postMessage({ type: "sign-out" });
  forget("");
}

function forget(problem) {
  sessionStorage.removeItem(STORED);
  useKey("", () => {});
  forgetAll();
  forgetSandboxes();
  Object.assign(session, { identity: null, isChecking: false, problem });
  redraw();
}

export function restoreSession() {
  let isAsking = !signInWithStoredKey();
  tabs.onmessage = ({ data }) => {
    if (data.type === "sign-out") forget("");
    else if (data.type === "ask" && session.identity) {
      tabs.postMessage({ type: "key", key: sessionStorage.getItem(STORED) });
    } else if (data.type === "key" && isAsking) {
      isAsking = false;
      signIn(data.key);
    }
  };
  if (!isAsking) return;
  tabs.postMessage({ type: "ask" });
  setTimeout(() => {
    if (isAsking) session.isChecking = false;
    redraw();
  }, WAIT_FOR_TABS);
}
