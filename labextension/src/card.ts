/** The card that stands for a diagnostic among a cell's outputs. */

import type { ICellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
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
import { remakeNotice } from './fix';
import { FixButton } from './fixbutton';
import { severityIcons } from './icons';
import type { Settings } from './settings';

export interface Host {
  panel: NotebookPanel;
  settings: Settings;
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

class Card extends Widget implements IRenderMime.IRenderer {
  private readonly status = element('div', 'nbsafe-status');
  private fixButton: FixButton | null = null;

  constructor(private readonly host: Host | null) {
    super();
    this.addClass('nbsafe-output');
    this.status.setAttribute('role', 'status');
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.fixButton?.dispose();
    this.status.replaceChildren();
    const diagnostic = readDiagnostic(model.data[MIME_TYPE]);
    this.node.replaceChildren(
      diagnostic ? this.build(diagnostic) : element('pre', 'nbsafe-plain', plainMessage(model.data))
    );
    return Promise.resolve();
  }

  override dispose(): void {
    this.fixButton?.dispose();
    super.dispose();
  }

  private build(diagnostic: Diagnostic): HTMLElement {
    const { severity, code, explanation, fix } = diagnostic;
    const card = element('div', 'nbsafe-card', headline(diagnostic), facts(this.rows(diagnostic)));
    card.dataset.nbsafeSeverity = severity;
    card.setAttribute('role', 'group');
    card.setAttribute('aria-label', `nbsafe ${severity} ${code}`);

    const actions = element('div', 'nbsafe-actions', this.status);
    if (this.host && fix?.mark.length) {
      const { panel, settings } = this.host;
      this.fixButton = new FixButton(panel, settings, diagnostic.id, text => this.say(text));
      actions.prepend(this.fixButton.node);
      this.say(fix.remake.length ? remakeNotice(fix.remake) : '');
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
    const name = cellName(place.count);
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
