-- Made-up payments and sensor readings, written to Kafka as they happen.

CREATE STREAM payments (id BIGINT, card TEXT, country TEXT, amount DOUBLE, is_fraud BOOLEAN, ts TIMESTAMP)
FROM 'generate://transactions' WITH (rate = 100);

CREATE STREAM readings (sensor TEXT, temperature DOUBLE, vibration DOUBLE, ts TIMESTAMP)
FROM 'generate://sensors' WITH (rate = 100);

CREATE SINK payments_out INTO 'kafka://${KAFKA:-kafka:9092}/payments'
WITH (key = 'card', delivery = 'at_least_once') AS SELECT * FROM payments;

CREATE SINK readings_out INTO 'kafka://${KAFKA:-kafka:9092}/readings'
WITH (key = 'sensor', delivery = 'at_least_once') AS SELECT * FROM readings;
