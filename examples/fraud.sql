-- Card fraud: features from each card's recent past, a model that learns as it scores, an alert for each stolen card.
-- To run it on your own payments: stream-dm run fraud.sql --from payments=kafka://localhost:9092/payments

CREATE STREAM payments (
  id BIGINT, card TEXT, country TEXT, amount DOUBLE, is_fraud BOOLEAN, ts TIMESTAMP,
  WATERMARK FOR ts AS ts - INTERVAL '2' SECOND
) FROM 'generate://transactions?rows=60000';

CREATE VIEW features AS
SELECT *, count(*) OVER last_5s AS recent_payments, amount / avg(amount) OVER last_hour AS vs_usual
FROM payments
WINDOW last_5s   AS (PARTITION BY card ORDER BY ts RANGE BETWEEN INTERVAL '5' SECOND PRECEDING AND CURRENT ROW),
       last_hour AS (PARTITION BY card ORDER BY ts RANGE BETWEEN INTERVAL '1' HOUR PRECEDING AND CURRENT ROW);

-- Each payment is scored before its label is learned.
CREATE MODEL fraud ON features
USING boosting(models => 10)
FEATURES (amount, recent_payments, vs_usual, country)
LABEL is_fraud;

CREATE ALERT likely_fraud BY (card)
WITH (severity = 'critical', summary = '{card} paid {amount} in {country}') AS
SELECT id, card, country, amount, round(probability, 2) AS probability
FROM fraud WHERE probability > 0.9;

CREATE METRIC suspect_spend_total BY (country)
WITH (type = 'counter', help = 'The amount of payments that look like fraud.') AS
SELECT country, amount AS value FROM fraud WHERE probability > 0.9;
