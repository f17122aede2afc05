import java.io.FileReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.ScalarFunction;

/**
 * Runs jobs one after another in this JVM, and prints the wall and CPU seconds of each.
 *
 * <p>The arguments are a file of settings, then a file for each job: SQL statements between NUL characters, of which
 * the last starts the job. "SET name=value" changes a setting for one job. Planning and starting the cluster are not
 * counted.
 */
public class FlinkRunner {
    public static void main(String[] arguments) throws Exception {
        Properties properties = new Properties();
        properties.load(new FileReader(arguments[0]));
        Configuration settings = new Configuration();
        properties.forEach((name, value) -> settings.setString((String) name, (String) value));

        for (int job = 1; job < arguments.length; job++) {
            TableEnvironment tables = TableEnvironment.create(settings);
            TableResult result = null;
            for (String statement : Files.readString(Path.of(arguments[job])).split("\0")) {
                if (statement.startsWith("SET ")) {
                    String[] setting = statement.substring(4).split("=", 2);
                    tables.getConfig().set(setting[0], setting[1]);
                } else {
                    result = tables.executeSql(statement);
                }
            }
            double cpu = cpuSeconds();
            long millis = result.getJobClient().get().getJobExecutionResult().get().getNetRuntime();
            System.out.println(millis / 1e3 + " " + (cpuSeconds() - cpu));
        }
        System.exit(0);
    }

    /** A lookup join at its quickest, as Flink's file connector has none: a CSV file of numbers and texts. */
    public static class LookUp extends ScalarFunction {
        private final Map<Long, String> values = new HashMap<>();

        @Override
        public void open(FunctionContext context) throws Exception {
            Files.readAllLines(Path.of(context.getJobParameter("file", null))).stream()
                    .skip(1)
                    .map(line -> line.split(","))
                    .forEach(cells -> values.put(Long.valueOf(cells[0]), cells[1]));
        }

        public String eval(Long key) {
            return values.get(key);
        }
    }

    private static double cpuSeconds() {
        return ProcessHandle.current().info().totalCpuDuration().get().toMillis() / 1e3;
    }
}
