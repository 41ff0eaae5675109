/** The card that stands for a diagnostic among a cell's outputs. */

import type { ICellModel } from '@jupyterlab/cells';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';

import { cellName, findCell, lineOf, reveal } from './cells';
import {
  type CellReference,
  type Diagnostic,
  MIME_TYPE,
  plainMessage,
  readDiagnostic,
  SEVERITY_LABELS
} from './diagnostic';
import { button, element, type Fact, facts, prose } from './dom';
import { FixButton } from './fixbutton';
import { severityIcons } from './icons';
import type { Provenance } from './provenance';
import type { Settings } from './settings';

const FROM_AN_EARLIER_KERNEL =
  'This message did not come from the running kernel, so its cell numbers are out of date. Run the cell again.';

export interface Host {
  panel: NotebookPanel;
  tracker: INotebookTracker;
  settings: Settings;
  provenance: Provenance;
}

/** Without a host, cards have no links and no fix. */
export function rendererFactory(host: Host | null): IRenderMime.IRendererFactory {
  return { safe: true, mimeTypes: [MIME_TYPE], defaultRank: 0, createRenderer: () => new Card(host) };
}

export function headline({ severity, code, message }: Diagnostic): HTMLElement {
  const node = element(
    'div',
    'nbsafe-headline',
    severityIcons[severity].element({ tag: 'span', className: 'nbsafe-icon' }),
    element('span', 'nbsafe-severity', SEVERITY_LABELS[severity]),
    ' ',
    element('span', 'nbsafe-code', code),
    ' ',
    element('span', 'nbsafe-message', prose(message))
  );
  node.dataset.nbsafeSeverity = severity;
  return node;
}

/** In this kernel, `In [2]` is some other cell. */
function asFormer(text: string): string {
  return text.replace(/\bIn \[\d+\]/g, 'the former $&');
}

function withFormerCounts(diagnostic: Diagnostic): Diagnostic {
  const { message, notes, help } = diagnostic;
  return { ...diagnostic, message: asFormer(message), notes: notes.map(asFormer), help: asFormer(help) };
}

class Card extends Widget implements IRenderMime.IRenderer {
  private readonly status = element('div', 'nbsafe-status');
  private fixButton: FixButton | null = null;
  private diagnostic: Diagnostic | null = null;
  private isStale = false;

  constructor(private readonly host: Host | null) {
    super();
    this.addClass('nbsafe-output');
    this.status.setAttribute('role', 'status');
    host?.provenance.changed.connect(this.onProvenance, this); // a widget's signals are cleared when it is disposed
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.diagnostic = readDiagnostic(model.data[MIME_TYPE]);
    if (this.diagnostic) {
      this.draw(this.diagnostic);
    } else {
      this.node.replaceChildren(element('pre', 'nbsafe-plain', plainMessage(model.data)));
    }
    return Promise.resolve();
  }

  override dispose(): void {
    this.fixButton?.dispose();
    super.dispose();
  }

  private onProvenance(provenance: Provenance): void {
    if (this.diagnostic && provenance.isStale(this.diagnostic.id) !== this.isStale) {
      this.draw(this.diagnostic);
    }
  }

  private draw(diagnostic: Diagnostic): void {
    this.fixButton?.dispose();
    this.isStale = this.host?.provenance.isStale(diagnostic.id) ?? false;
    this.say(this.isStale ? FROM_AN_EARLIER_KERNEL : '');
    this.node.replaceChildren(this.build(this.isStale ? withFormerCounts(diagnostic) : diagnostic));
  }

  private build(diagnostic: Diagnostic): HTMLElement {
    const { severity, code, explanation, hasFix } = diagnostic;
    const card = element('div', 'nbsafe-card', headline(diagnostic), facts(this.rows(diagnostic)));
    card.classList.toggle('nbsafe-stale', this.isStale);
    card.dataset.nbsafeSeverity = severity;
    card.setAttribute('role', 'group');
    card.setAttribute('aria-label', `nbsafe ${severity} ${code}`);

    const actions = element('div', 'nbsafe-actions', this.status);
    if (this.host && hasFix && !this.isStale) {
      this.fixButton = new FixButton(this.host, diagnostic.id, text => this.say(text));
      actions.prepend(this.fixButton.node);
    }
    card.append(actions);
    if (explanation) {
      const summary = element('summary', '', `About ${code}`);
      card.append(element('details', 'nbsafe-explanation', summary, element('p', '', prose(explanation))));
    }
    return card;
  }

  private rows({ path, notes, help, location, definedIn }: Diagnostic): Fact[] {
    const rows: Fact[] = [];
    if (path) {
      rows.push(['Path', element('code', 'nbsafe-path', path)]);
    }
    if (location) {
      rows.push(['Where', this.link(location, cell => lineOf(cell, location.line) === location.sourceLine)]);
    }
    if (definedIn.length) {
      const places = definedIn.flatMap(({ name, ...place }, index) => [
        index ? '; ' : '',
        element('code', '', name),
        ' in ',
        this.link(place, cell => cell.sharedModel.getSource().includes(name))
      ]);
      rows.push(['Defined', element('span', '', ...places)]);
    }
    rows.push(...notes.map((note): Fact => ['Note', prose(note)]));
    if (help) {
      rows.push(['Help', prose(help)]);
    }
    return rows;
  }

  private link(
    place: CellReference & { line: number | null },
    resembles: (cell: ICellModel) => boolean
  ): Node | string {
    const name = this.isStale ? asFormer(cellName(place.count)) : cellName(place.count);
    const label = place.line ? `${name}, line ${place.line}` : name;
    const notebook = this.host?.panel.content;
    if (!notebook) {
      return label;
    }
    return button('nbsafe-link', label, () => {
      const cell = findCell(notebook, place, resembles);
      if (cell) {
        void reveal(notebook, cell, place.line);
      } else {
        this.say('That cell is no longer in this notebook.');
      }
    });
  }

  private say(text: string): void {
    this.status.replaceChildren(prose(text));
  }
}
