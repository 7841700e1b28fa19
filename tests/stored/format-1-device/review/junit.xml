<?xml version="1.0" encoding="utf-8"?>
<testsuite name="calibwb sign-off: minmax" tests="3" failures="0" errors="0">
  <testcase classname="calibwb.device" name="Centred SQNR of y">
    <system-out>pass: 26.4 dB, 95% interval 22.2 to 29.4, limit at least 20</system-out>
  </testcase>
  <testcase classname="calibwb.device" name="Held-out samples">
    <system-out>pass: 160 samples, 95% interval -, limit at least 100</system-out>
  </testcase>
  <testcase classname="calibwb.device" name="Open errors">
    <system-out>pass: 0 findings, 95% interval -, limit at most 0</system-out>
  </testcase>
</testsuite>