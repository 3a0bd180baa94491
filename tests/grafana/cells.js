// Reads a list of {panel, labels, value} from stdin, and prints each row's text by heading.
const { window } = new (require("jsdom").JSDOM)("", { url: "http://localhost/" });
const { document, localStorage } = window;
Object.assign(global, { window, document, localStorage, self: window });
global.navigator ??= window.navigator;
const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

// The application fills these registries, not the library.
grafana.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(grafana.standardTransformers))].map((transformation) => ({
    id: transformation.id,
    name: transformation.name,
    transformation,
  })),
);
grafana.standardFieldConfigEditorRegistry.setInit(() =>
  ["unit", "decimals", "mappings", "noValue", "thresholds"].map((id) => ({
    id,
    name: id,
    path: id,
    process: (value) => value,
    shouldApply: () => true,
  })),
);

async function cells({ panel, labels, value }) {
  const frame = grafana.toDataFrame({
    fields: [
      { name: "Time", type: "time", values: [0] },
      ...Object.entries(labels).map(([name, text]) => ({ name, type: "string", values: [text] })),
      { name: "Value", type: "number", values: [value] },
    ],
  });
  const [table] = grafana.applyFieldOverrides({
    data: await lastValueFrom(grafana.transformDataFrame(panel.transformations, [frame])),
    fieldConfig: panel.fieldConfig,
    replaceVariables: (text) => text,
    theme: grafana.createTheme(),
  });
  return Object.fromEntries(
    table.fields.map((field) => [
      grafana.getFieldDisplayName(field, table),
      grafana.formattedValueToString(field.display(field.values[0])),
    ]),
  );
}

const rows = JSON.parse(require("fs").readFileSync(0, "utf8"));
Promise.all(rows.map(cells)).then((shown) => console.log(JSON.stringify(shown)));
