import type { Cell, ICodeCellModel } from '@jupyterlab/cells';
import type { CodeMirrorEditor } from '@jupyterlab/codemirror';
import type { IDisposable } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';

import { Badge } from './badge';
import type { Host } from './card';
import { type Diagnostic, diagnosticsIn } from './diagnostic';
import { markerOf } from './marker';
import { drawSquiggles } from './squiggles';

/** Follows one code cell, and keeps its badge and squiggles. An off-screen cell gets them when it gets its editor. */
export class CellWatcher implements IDisposable {
  readonly edited = new Signal<this, void>(this);
  readonly diagnosticsChanged = new Signal<this, void>(this);
  isDisposed = false;

  /** The diagnostics among this cell's outputs. They may point at code in other cells. */
  diagnostics: Diagnostic[];
  /** The diagnostics, from any cell's outputs, that point at code in this one. */
  underlined: Diagnostic[] = [];

  private hasEditor = false;
  private badge: Badge | null = null;

  constructor(
    readonly cell: Cell,
    private readonly host: Host
  ) {
    const model = cell.model as ICodeCellModel;
    this.diagnostics = diagnosticsIn(model);
    model.outputs.changed.connect(this.onOutputsChanged, this);
    model.sharedModel.changed.connect(this.onChanged, this);
    host.settings.changed.connect(this.draw, this);
    void cell.ready.then(() => {
      this.hasEditor = true;
      this.draw();
    });
  }

  underline(diagnostics: Diagnostic[]): void {
    if (diagnostics.length !== this.underlined.length || diagnostics.some((item, at) => item !== this.underlined[at])) {
      this.underlined = diagnostics;
      this.draw();
    }
  }

  dispose(): void {
    this.isDisposed = true;
    this.badge?.dispose();
    Signal.clearData(this);
  }

  private onOutputsChanged(): void {
    const diagnostics = diagnosticsIn(this.cell.model);
    if (diagnostics.length || this.diagnostics.length) {
      this.diagnostics = diagnostics;
      this.diagnosticsChanged.emit();
    }
  }

  private onChanged(_: unknown, change: { sourceChange?: unknown }): void {
    if (change.sourceChange) {
      this.edited.emit();
      this.drawBadge();
    }
  }

  private get canDraw(): boolean {
    return this.hasEditor && !this.isDisposed && !this.cell.isDisposed;
  }

  private draw(): void {
    this.drawBadge();
    if (this.canDraw && this.cell.editor) {
      drawSquiggles(this.cell.editor as CodeMirrorEditor, this.host.settings.values.underline ? this.underlined : []);
    }
  }

  private drawBadge(): void {
    if (this.canDraw && this.host.settings.values.showPortableMark && markerOf(this.cell.model)) {
      this.badge ??= new Badge(this.cell, this.host.panel.sessionContext);
    } else {
      this.badge?.dispose();
      this.badge = null;
    }
  }
}
