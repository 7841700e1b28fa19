<?xml version="1.0" encoding="utf-8"?>
<testsuite name="calibwb sign-off: tuned" tests="3" failures="0" errors="0">
  <testcase classname="calibwb.simulated" name="Centred SQNR of head">
    <system-out>pass: 37.2 dB, 95% interval 36.4 to 38.0, limit at least 20</system-out>
  </testcase>
  <testcase classname="calibwb.simulated" name="Held-out samples">
    <system-out>pass: 104 samples, 95% interval -, limit at least 100</system-out>
  </testcase>
  <testcase classname="calibwb.simulated" name="Open errors">
    <system-out>pass: 0 findings, 95% interval -, limit at most 0</system-out>
  </testcase>
</testsuite>