/** The tooltip of a badge or a squiggle. It is on the page's body, where no cell can clip it. */

import { UUID } from '@lumino/coreutils';
import type { IDisposable } from '@lumino/disposable';

import { element } from './dom';

const GAP = 4;
/** Time for the pointer to cross from the anchor to the tooltip. */
const LINGER_MS = 200;

/** One is open at a time. It closes itself at any key, and when the pointer or the focus goes elsewhere. */
export class Tooltip implements IDisposable {
  private static current: Tooltip | null = null;
  private readonly node = element('div', 'nbsafe-tooltip jp-ThemedContainer');
  private readonly listeners = new AbortController();
  private closing: number | undefined;

  static isOpenOn(anchor: HTMLElement): boolean {
    return Tooltip.current?.anchor === anchor;
  }

  constructor(
    private readonly anchor: HTMLElement,
    ...content: Node[]
  ) {
    Tooltip.current?.dispose();
    Tooltip.current = this;
    this.node.id = `nbsafe-${UUID.uuid4()}`;
    this.node.setAttribute('role', 'tooltip');
    if (anchor.tabIndex >= 0) {
      anchor.setAttribute('aria-describedby', this.node.id);
    }
    document.body.append(this.node);
    this.setContent(...content);

    const options = { signal: this.listeners.signal, capture: true, passive: true };
    for (const type of ['pointerdown', 'focusin', 'wheel']) {
      document.addEventListener(type, event => this.holds(event) || this.dispose(), options);
    }
    document.addEventListener('pointermove', event => this.onPointer(event), options);
    document.addEventListener('scroll', () => this.place(), options);
    window.addEventListener('keydown', () => this.dispose(), options);
  }

  get isDisposed(): boolean {
    return this.listeners.signal.aborted;
  }

  setContent(...content: Node[]): void {
    this.node.replaceChildren(...content);
    this.place();
  }

  dispose(): void {
    if (this.isDisposed) {
      return;
    }
    this.listeners.abort();
    window.clearTimeout(this.closing);
    this.anchor.removeAttribute('aria-describedby');
    this.node.remove();
    Tooltip.current = null;
  }

  /** Puts it above its anchor if there is room, and keeps it inside the window. */
  private place(): void {
    const anchor = this.anchor.getBoundingClientRect();
    if (anchor.width === 0) {
      this.dispose(); // the anchor has left the page
      return;
    }
    const { style } = this.node;
    style.left = '0'; // so that its width does not depend on where it was
    const { width, height } = this.node.getBoundingClientRect();
    const above = anchor.top - GAP - height; // below, it would cover the code or the card that it is about
    style.left = `${Math.max(GAP, Math.min(anchor.left, window.innerWidth - width - GAP))}px`;
    style.top = `${above >= 0 ? above : anchor.bottom + GAP}px`;
  }

  /** Whether an event happened on the tooltip or its anchor. */
  private holds({ target }: Event): boolean {
    return target instanceof Node && (this.anchor.contains(target) || this.node.contains(target));
  }

  private onPointer(event: Event): void {
    if (this.holds(event)) {
      window.clearTimeout(this.closing);
      this.closing = undefined;
    } else {
      this.closing ??= window.setTimeout(() => this.dispose(), LINGER_MS);
    }
  }
}
