// Keeps a page's parts that are marked `data-refreshed` up to date, while its box is ticked.
// Only what has changed is replaced, so the focus and a screen reader's place stay where they are.
"use strict";
{
    const SECONDS = 10;
    const REMEMBERED = "django_deadletter.refresh";
    const control = document.getElementById("dl-refresh");
    const box = control.querySelector("input");
    const status = control.querySelector("[role=status]");
    let timer = null;
    let request = null;

    const say = (text) => {
        // Writing the same words again would have them read out again.
        if (status.textContent !== text) status.textContent = text;
    };

    // A link that leads elsewhere is another link. An element with an id is always itself.
    const isSame = (old, fresh) =>
        old.nodeType === Node.ELEMENT_NODE &&
        old.nodeName === fresh.nodeName &&
        old.id === fresh.id &&
        (old.id !== "" || old.getAttribute("href") === fresh.getAttribute("href"));

    const update = (old, fresh) => {
        if (old.isEqualNode(fresh)) return;
        if (!isSame(old, fresh)) return old.replaceWith(fresh);
        for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
            const value = fresh.getAttribute(name);
            if (name === "open" || value === old.getAttribute(name)) continue;
            value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
        }
        const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
        freshes.forEach((node, at) => (olds[at] ? update(olds[at], node) : old.append(node)));
        olds.slice(freshes.length).forEach((node) => node.remove());
    };

    // What had the focus may have moved, as a failure group does when it outgrows another.
    const refocus = (lost, part) => {
        const links = [...part.querySelectorAll("a")].filter(
            (link) => link.getAttribute("href") === lost.getAttribute("href"),
        );
        const same =
            document.getElementById(lost.id) ??
            links.find((link) => link.textContent === lost.textContent) ??
            links[0];
        // Never a neighbour, on which Enter would do something else.
        if (!same) part.tabIndex = -1;
        (same ?? part).focus({ preventScroll: true });
    };

    const show = (page) => {
        for (const part of document.querySelectorAll("[data-refreshed]")) {
            const focused = document.activeElement;
            const hadFocus = part.contains(focused);
            const fresh = page.getElementById(part.id);
            if (focused === part) fresh.tabIndex = -1;
            update(part, fresh);
            if (hadFocus && document.activeElement !== focused) refocus(focused, part);
        }
    };

    const refresh = async () => {
        // Nobody reads a hidden tab, and selected text is about to be copied.
        const selection = getSelection();
        const isCopying = selection.anchorNode?.parentElement?.closest("[data-refreshed]");
        if (document.hidden || (isCopying && !selection.isCollapsed)) return schedule();
        const own = (request = new AbortController());
        const giveUp = setTimeout(() => own.abort(), 3 * SECONDS * 1000);
        try {
            const headers = { "X-Deadletter-Refresh": "1" };
            const answer = await fetch(location.href, { headers, redirect: "manual", signal: own.signal });
            if (answer.type === "opaqueredirect" || answer.status === 403) {
                box.checked = false;
                return say(status.dataset.refused);
            }
            if (!answer.ok) throw new Error(answer.statusText);
            show(new DOMParser().parseFromString(await answer.text(), "text/html"));
            say("");
        } catch {
            if (own === request) say(status.dataset.failed);
        } finally {
            clearTimeout(giveUp);
        }
        if (own === request) schedule();
    };

    // The wait begins when an answer has come, so a slow site is never asked twice at once.
    const schedule = (seconds = SECONDS) => {
        clearTimeout(timer);
        request?.abort();
        request = null;
        if (box.checked) timer = setTimeout(refresh, seconds * 1000);
    };

    box.addEventListener("change", () => {
        say("");
        schedule(0);
        localStorage.setItem(REMEMBERED, box.checked);
    });
    document.addEventListener("visibilitychange", () => schedule(0));
    control.querySelector("label").hidden = false;
    box.checked = localStorage.getItem(REMEMBERED) === "true";
    schedule();
}
