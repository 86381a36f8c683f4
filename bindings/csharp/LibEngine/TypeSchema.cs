#nullable enable

namespace LibEngine
{
    /// <summary>The schemas that ParseAsync derives.</summary>
    public static class TypeSchema
    {
        /// <summary>Gives a type's JSON schema, for a prompt or for Request.JsonSchema.</summary>
        public static string For<T>() => JsonWriter.Write(ShapeBuilder.ForType(typeof(T)).Schema);
    }
}
