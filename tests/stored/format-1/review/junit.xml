<?xml version="1.0" encoding="utf-8"?>
<testsuite name="calibwb sign-off: tuned" tests="4" failures="0" errors="2">
  <testcase classname="calibwb.simulated" name="Loss in labels equal to FP32&#39;s">
    <error message="inconclusive: 0.00 points, 95% interval -10.66 to 10.66, limit at most 1"/>
    <system-out>inconclusive: 0.00 points, 95% interval -10.66 to 10.66, limit at most 1</system-out>
  </testcase>
  <testcase classname="calibwb.simulated" name="Centred SQNR of y">
    <system-out>pass: 33.0 dB, 95% interval 30.7 to 35.5, limit at least 20</system-out>
  </testcase>
  <testcase classname="calibwb.simulated" name="Held-out samples">
    <error message="inconclusive: 24 samples, 95% interval -, limit at least 100"/>
    <system-out>inconclusive: 24 samples, 95% interval -, limit at least 100</system-out>
  </testcase>
  <testcase classname="calibwb.simulated" name="Open errors">
    <system-out>pass: 0 findings, 95% interval -, limit at most 0</system-out>
  </testcase>
</testsuite>