"""A run as one self-contained page."""

from typing import Any

import jinja2

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>jaxmem: {{ benchmark }}</title>
<style>
  body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; }
  table { border-collapse: collapse; margin-bottom: 1rem; }
  th, td { padding: .3rem .8rem; border-bottom: 1px solid #ddd; text-align: left; }
  td { vertical-align: top; white-space: pre-line; }
  summary { cursor: pointer; padding: .2rem 0; }
</style>
<h1>{{ benchmark }}, with {{ model }}</h1>
<table>
  <tr><th>Agent<th>Questions<th>F1<th>Exact match<th>Contains<th>Prompt tokens<th>Seconds
  {% for name, a in agents.items() %}
  <tr><td>{{ name }}<td>{{ a.n }}<td>{{ a.f1|round(1) }}<td>{{ a.em|round(1) -}}
    <td>{{ a.contains|round(1) }}<td>{{ a.prompt_tokens|round|int -}}
    <td>{{ a.seconds|round|int }}</tr>
  {% endfor %}
</table>
{% set first = agents.values()|first %}
{% if first.categories %}
<h2>F1 / contains the answer</h2>
<table>
  <tr><th><th>Questions{% for name in agents %}<th>{{ name }}{% endfor %}</tr>
  {% for kind in ("categories", "groups") %}
  {% for key, part in first[kind].items() %}
  <tr><td>{{ key }} {{ part.name }}<td>{{ part.n -}}
    {% for a in agents.values() -%}
    <td>{{ a[kind][key].f1|round(1) }} / {{ a[kind][key].contains|round(1) -}}
    {% endfor %}</tr>
  {% endfor %}
  {% endfor %}
</table>
{% endif %}
<h2>Questions</h2>
{% for rows in questions %}
<details>
  <summary>{{ rows[0].id }} {{ rows[0].question }} <b>{{ rows[0].answer }}</b></summary>
  <table>
    <tr><th>Agent<th>Prediction<th>Score<th>Evidence
    {% for row in rows %}
    <tr><td>{{ row.agent }}<td>{{ row.prediction }}<td>{{ row.f1|round(2) -}}
      <td>{{ row.evidence|join }}</tr>
    {% endfor %}
  </table>
</details>
{% endfor %}
</html>
"""


def render_report(results: dict[str, Any], predictions: list[dict[str, Any]]) -> str:
    questions: dict[str, list[dict[str, Any]]] = {}
    for row in predictions:
        questions.setdefault(row["id"], []).append(row)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["round"] = lambda x, digits=0: "–" if x is None else round(x, digits)
    return environment.from_string(_PAGE).render(**results, questions=questions.values())
