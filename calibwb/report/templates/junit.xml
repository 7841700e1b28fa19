<?xml version="1.0" encoding="utf-8"?>
<testsuite name="calibwb sign-off: {{ report.run }}" tests="{{ rows | length }}" failures="{{ rows | selectattr('Result', 'eq', 'fail') | list | length }}" errors="{{ rows | selectattr('Result', 'eq', 'inconclusive') | list | length }}">
{% for row in rows %}
  {% set detail = row.Result ~ ": " ~ row.Measured ~ ", 95% interval " ~ row["95% interval"] ~ ", limit " ~ row.Limit ~ (". " ~ row.Note if row.Note else "") %}
  <testcase classname="calibwb.{{ report.evidence }}" name="{{ row.Gate }}">
  {% if row.Result != "pass" %}
    <{{ "failure" if row.Result == "fail" else "error" }} message="{{ detail }}"/>
  {% endif %}
    <system-out>{{ detail }}</system-out>
  </testcase>
{% endfor %}
</testsuite>
